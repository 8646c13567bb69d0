from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass

from ckptdiff.backends import Unavailable
from ckptdiff.backends.readings import Refused
from ckptdiff.convert.gguf.metadata import Metadata, metadata_of
from ckptdiff.core import formats
from ckptdiff.core.checkpoint import Serving
from ckptdiff.diagnosis import Case, Effects, Rule, Skipped, advice
from ckptdiff.diagnosis.needs import EVERY_NAME, needs
from ckptdiff.diagnosis.tokens import quoted
from ckptdiff.loaders.harmless import chat_template
from ckptdiff.model import Model

DIFFERS = Rule(
    "modelfile-differs",
    "warning",
    "Ollama's Modelfile or manifest lacks the model's template, system prompt or stop token.",
    "Ollama does not run a GGUF's own template. Without TEMPLATE it takes a built-in one that "
    "looks alike, or sends the bare question. It is an error if TEMPLATE has none of the model's "
    "turn markers, or if ADAPTER is absent or is already merged in.",
    "With `--source MODEL --run`, the finding has the lines to add. `--server` shows what is sent.",
)
_SYSTEM = "<system text>"
_FIRST = "<first text>"
_ANSWER = "<answer text>"
_SECOND = "<second text>"
_MARKER = re.compile(r"<[^<>\s]{1,60}>|\[/?INST\]")
_TO_DECIDE = "only verify MODEL --server URL shows what Ollama sends"


@dataclass(frozen=True)
class _Layout:
    """What a chat template writes around the texts."""

    template: str  # the same, for Ollama
    system: str | None  # its default
    turn_end: str | None


@needs(EVERY_NAME)
def check(case: Case) -> Effects:
    serving = case.checkpoint.serving
    if serving is None:
        return
    if case.checkpoint.format is not formats.GGUF:
        yield Skipped(serving.file, "it begins from a folder; give the model's manifest instead")
        return
    yield from _of_adapters(case, serving)
    source, metadata = case.options.source, metadata_of(case.checkpoint)
    template = (source and chat_template(source.folder)) or metadata.get("tokenizer.chat_template")
    if not isinstance(template, str) or serving.has_renderer:
        return
    can_render = source is not None and case.options.runner is not None
    layout = _layout_of(source, metadata) if source and can_render else None
    lacks, is_certain = _of_template(serving, template, layout, metadata)
    lines = [f'TEMPLATE """{layout.template}"""'] if layout and lacks else []
    if layout and layout.system and not (serving.system or layout.system in str(serving.template)):
        lacks.append("lacks the model's default system prompt")
        lines.append(f'SYSTEM """{layout.system}"""')
    ends = (metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot"))
    tokens = metadata.tokens
    stops = {*serving.stops, *(tokens[n] for n in ends if type(n) is int and 0 <= n < len(tokens))}
    if layout and layout.turn_end and (layout.turn_end not in stops or serving.template is None):
        lacks += [] if layout.turn_end in stops else [f"does not stop at {layout.turn_end!r}"]
        lines.append(f'PARAMETER stop "{layout.turn_end}"')
    if not lacks:
        hint = "" if can_render else "; --source MODEL --run compares its system prompt and stops"
        yield Skipped(f"the exact prompts of {serving.file}", _TO_DECIDE + hint)
        return
    step = "verify with --source MODEL --run, which prints the lines to add"
    if can_render:
        step = "take the TEMPLATE of its base in Ollama's library, and check that with --server"
    effect = "Chats are then formatted differently than in training"
    if serving.template is None:
        effect = f"Ollama then guesses a template, or sends the bare question; {_TO_DECIDE}"
    yield DIFFERS.found(
        f"{serving.file} {', and '.join(lacks)}. {effect}.",
        advice("add the lines below to the Modelfile" if lines else step),
        severity="error" if is_certain else "warning",
        lines=lines,
    )


def _of_template(
    serving: Serving, own: str, layout: _Layout | None, metadata: Metadata
) -> tuple[list[str], bool]:
    """What is wrong with it, and whether that is certain to harm."""
    if serving.template is None:
        return ["has no TEMPLATE" + ("" if serving.stops else " and no stop token")], False
    # The model's own template may have markers, as for tools, that a plain chat does not use.
    markers = set(_MARKER.findall(layout.template if layout else own)).intersection(metadata.tokens)
    absent = sorted(marker for marker in markers if marker not in serving.template)
    if absent and (layout or len(absent) == len(markers)):
        return [f"has a TEMPLATE without the model's {quoted(absent)}"], len(absent) == len(markers)
    if serving.system and not re.search(r"\.(System|Messages)\b", serving.template):
        return ["has a SYSTEM that its TEMPLATE does not use"], False
    return [], False


def _of_adapters(case: Case, serving: Serving) -> Effects:
    for path in serving.adapters:
        if not os.path.exists(path):
            message = f"{serving.file} has the ADAPTER {path}, which is not there."
            yield DIFFERS.found(message, advice("correct that path"), severity="error")
        elif (case.known.strength or 0) > 0.5:
            message = f"The GGUF has the adapter merged in, and {serving.file} adds an ADAPTER too."
            yield DIFFERS.found(message, advice("take the ADAPTER line out"), severity="error")
        else:
            yield Skipped(f"the ADAPTER of {serving.file}", "only --server shows whether it acts")


def _layout_of(source: Model, metadata: Metadata) -> _Layout | None:
    """None if the template is not one text around each message, which Ollama's could be too."""
    roles = {_SYSTEM: "system", _FIRST: "user", _ANSWER: "assistant", _SECOND: "user"}
    turns = [{"role": role, "content": text} for text, role in roles.items()]
    chats = [turns[1:2], turns[1:], turns[:2]]
    with suppress(Unavailable, Refused, ValueError, IndexError):
        texts = source.tokenizer_files.prompts(source.portable_config, chats)
        asked, plain, briefed = (text.removeprefix(_added_start(metadata)) for text in texts)
        opening, before_answer = asked.split(_FIRST)
        end, before_user = _split_at_a_marker(plain.split(_ANSWER)[1].split(_SECOND)[0])
        if plain != f"{asked}{_ANSWER}{end}{before_user}{_SECOND}{before_answer}":
            return None
        start, system, default = opening.removesuffix(before_user), "", None
        if _SYSTEM in briefed:
            if not briefed.split(_FIRST)[0].endswith(before_user):
                return None  # it puts the system message into the first turn
            before, after = briefed.split(_FIRST)[0].removesuffix(before_user).split(_SYSTEM)
            system = f"{{{{ if .System }}}}{before}{{{{ .System }}}}{after}{{{{ end }}}}"
            if start.startswith(before) and start.endswith(after):
                default = start[len(before) : len(start) - len(after)] or None
        if not opening.endswith(before_user) or (start and not default):
            return None  # Ollama would repeat that opening at every turn
        turn = f"{before_user}{{{{ .Prompt }}}}{before_answer}{{{{ .Response }}}}{end}"
        marker = _MARKER.search(end)
        return _Layout(system + turn, default, marker[0] if marker else None)
    return None


def _added_start(metadata: Metadata) -> str:
    """The start token, if the runtime puts it first by itself."""
    number = metadata.get("tokenizer.ggml.bos_token_id")
    is_added = metadata.adds_start and type(number) is int
    return "".join(metadata.tokens[number:][:1]) if is_added else ""


def _split_at_a_marker(between: str) -> tuple[str, str]:
    """What ends an answer, and what begins the next question."""
    marker = re.match(rf"\s*(?:{_MARKER.pattern})\s*", between)
    return (marker[0], between[marker.end() :]) if marker else ("", between)
