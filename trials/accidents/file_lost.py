"""A copy leaves one file behind."""

from trials.scene import Scene

ORDER = 90


def happen(scene: Scene) -> str:
    path = scene.choose(scene.files() if scene.files()[1:] else [])
    path.unlink()
    return scene.name_of(path)
