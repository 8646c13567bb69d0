"""Whether a model has stopped ending its answers."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from ckptdiff.backends.outputs import Answered
from ckptdiff.diagnosis.rule import Diagnosis, Rule, advice
from ckptdiff.loaders.tokenizer import first_vocabulary
from ckptdiff.model import Model

NEVER_ENDS = Rule(
    "answers-never-end",
    "warning",
    "With `--run`: the model does not end its answers.",
    "It has learned the answers in `--data` but not the end token after them, or it no longer "
    "comes near ending where the model before it did. If the pad token is the end token, a "
    "collator that hides padding from the loss hides every end too. Equal ids alone are healthy.",
    "Train again with a pad token of its own. If an export lost its end tokens, export it again.",
)
_HARDLY_EVER, _SELDOM, _LIKELY = 0.01, 0.1, 0.5
_PHRASE = 16  # characters


def never_ends(
    model: Model, ours: list[Answered], name: str, theirs: list[Answered], was_trained: bool
) -> Iterator[Diagnosis]:
    """`theirs` are the answers of the model that it came from, which is called `name`."""
    if any(each.ended for each in ours):
        return
    given = [(each.fit, each.end) for each in ours if each.fit is not None and each.end is not None]
    fit, end = map(statistics.median, zip(*given, strict=True)) if given else (0.0, 1.0)
    if given and end > _SELDOM:  # its own answers are merely long
        return
    before = statistics.median(each.nearest_end for each in theirs) if theirs else 0
    now = max(each.nearest_end for each in ours)
    # A long answer does not come near its end either, but it does not repeat itself.
    loops = all(_repeats_itself(each.text) for each in ours)
    has_fallen = now < before / 2 if loops else now < _HARDLY_EVER and before > _SELDOM
    if was_trained and fit > _LIKELY:
        seen = (
            f"It has learned the data's answers, but gives the end token a probability of {end:.1g}"
        )
    elif has_fallen and before > (_SELDOM if was_trained else _LIKELY):
        seen = f"It gives the end token a probability of {now:.1g} at most, and {name} {before:.1g}"
    else:
        return
    vocabulary = first_vocabulary((model.folder, *model.lenders))
    special = vocabulary.special if vocabulary else {}
    pad = special.get("pad_token")
    pad_is_end = bool(pad) and pad == special.get("eos_token")
    message = f"None of its answers ended. {seen}."
    if not was_trained:
        step = f"check its end tokens and its chat template against those of {name}"
    elif pad_is_end:
        message += (
            f" The likely cause: pad_token is the end token, {pad!r}, so the collator hid every "
            "end from the loss, and the end of an answer was never trained."
        )
        step = "train again with a pad token of its own, or a collator that masks by position"
    else:
        step = "check that each training text has the end token, and is not cut before it"
    yield NEVER_ENDS.found(message, advice(step), pad_is_end=pad_is_end)


def _repeats_itself(text: str) -> bool:
    return any(
        text.count(text[start : start + _PHRASE]) > 2 for start in range(len(text) - _PHRASE)
    )
