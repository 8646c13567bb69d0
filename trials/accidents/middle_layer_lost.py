"""A layer from within a stack is not saved."""

from trials.scene import Scene

ORDER = 20


def happen(scene: Scene) -> str:
    return scene.drop(scene.choose(scene.stack()[1:-1]))
