"""A copy stops part of the way through a file."""

from trials.scene import Scene

ORDER = 80


def happen(scene: Scene) -> str:
    path = scene.choose(scene.files())
    content = path.read_bytes()
    kept = int(len(content) * scene.choose([0, 0.1, 0.5, 0.95]))
    path.write_bytes(content[:kept])
    return f"{scene.name_of(path)} at {kept} of {len(content)} bytes"
