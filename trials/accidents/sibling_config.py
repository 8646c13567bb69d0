"""The config is that of a relative with other sizes."""

from trials.configs import other_sizes
from trials.scene import Scene

ORDER = 40


def happen(scene: Scene) -> str:
    config = scene.read_json("config.json")
    return scene.edit_json("config.json", scene.choose(other_sizes(config)))
