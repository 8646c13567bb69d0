from __future__ import annotations

from ckptdiff.core.names import OLD_BUFFER, brief
from ckptdiff.diagnosis import Case, Effects, Rule
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs

IGNORED = Rule(
    "tensor-ignored",
    "note",
    "A stored tensor is not loaded, and the model does not need it.",
    "Older releases saved buffers that are now computed, such as `position_ids`, `inv_freq` and "
    "attention masks. Some classes also skip parts that they do not build.",
    "None is needed. repair keeps them, as the release that wrote them expects them.",
)


@needs(TRANSFORMERS)
def check(case: Case) -> Effects:
    view = case.view
    buffers = [
        name
        for name in case.unexpected
        if view.qualified(name) in case.blueprint.unsaved or OLD_BUFFER.search(name)
    ]
    ignored = [name for name in view.load.ignored if name not in case.known.settled]
    stored = view.stored_or_own([*buffers, *ignored])
    if stored:
        yield IGNORED.found(
            f"Stored, but not loaded by this transformers: {brief(stored)}.",
            tensors=stored,
            settles=buffers,
        )
