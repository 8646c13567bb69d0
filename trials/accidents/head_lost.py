"""The body is saved without its head."""

import re

from trials.scene import Scene

ORDER = 20


_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out|classifier|proj_out|generator_lm_head)\.")


def happen(scene: Scene) -> str:
    return scene.drop(scene.choose([m[0] for m in map(_HEAD.match, scene.names()) if m]))
