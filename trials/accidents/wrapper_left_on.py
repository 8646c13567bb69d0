"""The state dict is taken from the wrapper, and not from the model in it."""

from trials.scene import Scene

ORDER = 30


def happen(scene: Scene) -> str:
    scene.names()
    prefix = scene.choose(["module.", "_orig_mod.", "module._orig_mod.", "_module."])
    scene.rename(lambda name: prefix + name)
    return prefix
