"""The config is that of a relative that also differs in a field with no shape."""

from trials.configs import other_behaviour, other_sizes
from trials.scene import Scene

ORDER = 40


def happen(scene: Scene) -> str:
    config = scene.read_json("config.json")
    changes = scene.choose(other_sizes(config)) | scene.choose(other_behaviour(config))
    return scene.edit_json("config.json", changes)
