"""One field of the config is edited by hand, and those that go with it are not."""

from trials.configs import other_behaviour, other_sizes
from trials.scene import Scene

ORDER = 45


def happen(scene: Scene) -> str:
    config = scene.read_json("config.json")
    changes = scene.choose(other_sizes(config) + other_behaviour(config))
    return scene.edit_json("config.json", dict([next(iter(changes.items()))]))
