"""With --run and --source: llama.cpp's own tokens and outputs, beside the source's."""

from __future__ import annotations

from ckptdiff.backends import Unavailable, llama_cpp
from ckptdiff.backends.outputs import Chatting, Reply, Scores
from ckptdiff.backends.sample_text import SAMPLE_TEXT
from ckptdiff.comparison.served import SIXTEEN_BITS, agreement, error_of
from ckptdiff.core import formats
from ckptdiff.diagnosis import Case, Effects, Known, Skipped, advice
from ckptdiff.diagnosis.needs import RELATED_SOURCE, needs, stored_as
from ckptdiff.diagnosis.shared_rules import SOURCE_DIFFERS, SOURCE_SETTINGS, export_again
from ckptdiff.model import Model
from ckptdiff.model.runner import Runner

_STARTS, _MOST_TOKENS = 4, 48
_TEXTS = ("It's 12345 o'clock, isn't it?", "def f(x):\n    return x  # 3.14", "Grüße, 世界!")


@needs(stored_as(formats.GGUF), RELATED_SOURCE)
def check(case: Case) -> Effects:
    runner, comparison = case.options.runner, case.with_source
    source, is_needed = comparison.a, comparison.not_undone is not None
    if not (runner and source.config and source.has_tokenizer) or case.known.has_errors:
        return
    if not (is_needed or llama_cpp.can_run()):
        return
    paragraphs = [each for each in (runner.text or SAMPLE_TEXT).split("\n") if each.strip()]
    texts = [*paragraphs[:_STARTS], *_TEXTS]
    try:
        theirs = source.tokenizer_files.encodings(source.portable_config, texts)
        with llama_cpp.running(case.local_path) as program:
            ours = list(map(program.ids_of, texts))
            starts = [each[0][:_MOST_TOKENS] for each in theirs[:_STARTS] if each[0]]
            replies = list(map(program.continued, starts)) if is_needed else []
        yield from _of_outputs(case, runner, source, replies, program.build) if replies else ()
    except Unavailable as reason:
        yield Skipped("llama.cpp's own run", str(reason))
        return
    if split := next(
        (t for t, ids, known in zip(texts, ours, theirs, strict=True) if ids and ids not in known),
        None,
    ):
        yield SOURCE_SETTINGS.found(
            f"{program.build} tokenizes text differently than {source.name} does, such as "
            f"{split[:60]!r}.",
            advice(
                "convert it with llama.cpp's own converter, from the tokenizer that it was trained "
                "with"
            ),
            severity="warning",
            fields=["encoding"],
        )


def _of_outputs(
    case: Case, runner: Runner, source: Model, replies: list[Reply], build: str
) -> Effects:
    def score(model: Model) -> list[Scores]:
        return runner.score(model, replies, Chatting("", []))

    tensors = [each for each in case.draft.tensors.values() if len(each.shape) > 1]
    errors = [each.rounding.error for each in tensors if each.rounding]
    is_bfloat16 = any(each.dtype.name == "bfloat16" for each in tensors)
    plain = SIXTEEN_BITS if is_bfloat16 else SIXTEEN_BITS / 3
    error = max(sum(errors) / len(errors), error_of(8) or 0) if errors else plain
    if (found := agreement(source, score(source), score, error)) is None:
        raise Unavailable("it gave too few tokens")
    figures = (
        f"KL {found.kl:.2g} over {found.places} tokens, where rounding gives {found.explained:.2g}"
    )
    if found.same is False:
        yield Known(unlike_source=True)
        yield SOURCE_DIFFERS.found(
            f"In {build} it does not compute what {source.name} computes: {figures}.",
            export_again(case),
            kl=found.kl,
        )
    else:
        yield Known(
            notices=[f"{build} ran it: {figures}"], faithful_in=build if found.same else None
        )
