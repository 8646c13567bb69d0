"""One rank's ZeRO file is from an earlier save."""

import shutil

from trials.scene import Scene

ORDER = 70


def happen(scene: Scene) -> str:
    path = scene.choose([path for path in scene.files() if path.match("*_optim_states.pt")])
    (earlier,) = scene.old.rglob(path.name)
    shutil.copy2(earlier, path)
    return scene.name_of(path)
