"""A script that filters the state dict drops one tensor too many."""

from trials.scene import Scene

ORDER = 20


def happen(scene: Scene) -> str:
    lost = scene.choose(scene.names())
    scene.rename(lambda name: None if name == lost else name)
    return lost
