"""What a copy computes also depends on its config and its tokens; a GGUF has both as metadata."""

from __future__ import annotations

from typing import Any

from ckptdiff.core.config_edits import differing_settings
from ckptdiff.core.names import count, listing
from ckptdiff.diagnosis import Case, Effects, Rule, Skipped, advice
from ckptdiff.diagnosis.config_fix import as_flags, shown
from ckptdiff.diagnosis.original import Original
from ckptdiff.diagnosis.shared_rules import export_again
from ckptdiff.loaders.harmless import chat_template
from ckptdiff.weights import gguf_settings

SETTINGS = Rule(
    "source-settings-differ",
    "error",
    "With `--source`: a setting or a token is not the source's.",
    "Config fields that change no shape are compared, and the token behind each id. For a GGUF so "
    "are rope, the context length, epsilon, the special ids and the chat template. Another context "
    "length or template is a warning.",
    "Export it again. A config field can be set with `repair --set FIELD=VALUE`.",
)


def check(case: Case) -> Effects:
    assert case.beside
    original, metadata = case.beside.original, case.checkpoint.gguf_metadata
    config = original.side.config
    if config is None:
        yield Skipped(f"the settings of {original.location}", "it has no config")
    elif metadata is not None:
        yield from _of_gguf(case, original, metadata)
    elif case.checkpoint.config and case.has_model:
        ours = case.blueprint.fields
        if not (theirs := case.fields_of(config)):
            yield Skipped(f"the settings of {original.location}", "it is of another model type")
        elif edits := differing_settings(ours, theirs):
            facts = listing(
                [f"{f} is {shown(ours[f])}, not {shown(v)}" for f, v in edits.items()], 6
            )
            yield SETTINGS.found(
                f"Unlike in {original.location}, {facts}.",
                advice(f"unless that was meant, repair with {as_flags(edits)}"),
                edits=edits,
            )
    yield from _tokens(case, original, metadata)


def _of_gguf(case: Case, original: Original, metadata: dict[str, Any]) -> Effects:
    assert case.beside
    unknown = case.beside.paired.ours.as_converted
    found = gguf_settings.differing(metadata, case.draft.tensors, original.side.config or {})
    for mild in (False, True):
        chosen = [s for s in found if (unknown or s.key.endswith(".context_length")) == mild]
        facts = [
            f"{s.key} is {shown(s.value)}, where {s.field} is {shown(s.wanted)}" for s in chosen
        ]
        if facts:
            yield SETTINGS.found(
                f"{listing(facts, 6)} in {original.location}.",
                export_again(case),
                severity="warning" if mild else "error",
            )
    wanted = next(filter(None, map(chat_template, original.folders)), None)
    template = metadata.get("tokenizer.chat_template")
    if isinstance(wanted, str) and str(template).strip() != wanted.strip():
        has = "another chat template than" if template else "no chat template, unlike"
        yield SETTINGS.found(
            f"It has {has} {original.name}, so chats are laid out otherwise than in training.",
            export_again(case),
            severity="warning",
        )


def _tokens(case: Case, original: Original, metadata: dict[str, Any] | None) -> Effects:
    theirs = original.vocabulary
    if metadata is None:
        own = case.side_files.vocabulary
        ours = own.tokens_from(0) if own and own.complete else {}
    else:
        ours = dict(enumerate(gguf_settings.tokens_of(metadata)))
    if not (theirs and theirs.complete):
        yield Skipped("the tokens", f"{original.location} has no vocabulary that ckptdiff reads")
    if not theirs:
        return
    if not ours:
        message = f"It has no tokenizer, and {original.name} has one."
        if case.checkpoint.owns_folder and not case.side_files.vocabulary:
            yield SETTINGS.found(
                message, advice("save the tokenizer beside it"), severity="warning"
            )
        return
    assert case.beside
    # A token that has no row in the model cannot be exported.
    rows = max((t.shape[0] for t, _ in case.beside.paired.pairs.values() if t.shape), default=0)
    wanted = theirs.tokens_from(0, rows)
    other = [n for n, token in wanted.items() if not _same_token(ours.get(n), token)]
    if other:
        first = other[0]
        has = repr(ours[first]) if first in ours else "absent"
        yield SETTINGS.found(
            f"{count(len(other), 'id')} of {original.name} stand for other tokens in it. The "
            f"first, {first:,}, is {has} in place of {wanted[first]!r}.",
            advice("export it again with the tokenizer that it was trained with"),
        )
    if metadata is not None:
        yield from _special_ids(case, original, metadata)


def _same_token(ours: str | None, theirs: str) -> bool:
    """The converter spells the spaces of added tokens out, and rewrites WordPiece's marks."""

    def plain(token: str) -> str:
        return token.removeprefix("##").translate({0x2581: " ", 0x120: " "}).strip()

    return ours is not None and (ours == theirs or plain(ours) == plain(theirs))


def _special_ids(case: Case, original: Original, metadata: dict[str, Any]) -> Effects:
    assert original.vocabulary
    for role, effect in (("bos", "Every prompt starts otherwise"), ("eos", "It may never stop")):
        wanted = original.vocabulary.id_of(f"{role}_token")
        stated = (original.side.config or {}).get(f"{role}_token_id")
        value = metadata.get(f"tokenizer.ggml.{role}_token_id")
        if wanted is not None and value not in (None, wanted):
            listed = value in (stated if isinstance(stated, list) else [stated])
            yield SETTINGS.found(
                f"tokenizer.ggml.{role}_token_id is {value}, where the tokenizer of "
                f"{original.name} has {wanted}. {effect}.",
                export_again(case),
                severity="warning" if listed else "error",
            )
