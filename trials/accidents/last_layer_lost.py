"""The last layer of a stack is not saved."""

from trials.scene import Scene

ORDER = 20


def happen(scene: Scene) -> str:
    return scene.drop(scene.stack()[-1])
