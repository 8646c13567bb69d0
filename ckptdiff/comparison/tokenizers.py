"""Two tokenizers, compared by what they do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from ckptdiff.backends import Environment
from ckptdiff.backends.readings import SAMPLE_TEXTS, Template, TokenizerReading, text_around
from ckptdiff.core.config_edits import as_ids, flat_fields, leaf
from ckptdiff.core.findings import Skipped
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.names import count
from ckptdiff.core.results import SettingDiff
from ckptdiff.loaders.side_files import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
)
from ckptdiff.loaders.tokenizer import Vocabulary
from ckptdiff.model import Model

_MOST_LISTED = 20
_OPTIONS = {
    "padding_side": "batches are padded on the other side",
    "truncation_side": "long texts are truncated at the other end",
    "model_max_length": "long texts are truncated at a different length",
}
_ROLES = {
    "bos_token": "every prompt starts with another token",
    "eos_token": "servers that ask the tokenizer wait for another token, and may never stop",
    "pad_token": "batches are padded with another token",
}


@dataclass(frozen=True)
class Ids:
    changed: dict[int, tuple[str, str]]  # A's token, and B's
    only_a: dict[int, str]
    only_b: dict[int, str]

    @cached_property
    def _not_shared(self) -> set[int]:
        return {*self.changed, *self.only_a, *self.only_b}

    def are_other_pieces(self, a: list[int], b: list[int]) -> bool:
        """Whether two encodings differ, though both tokenizers have all their tokens."""
        return a != b and self._not_shared.isdisjoint([*a, *b])


def ids_of(a: Model, b: Model) -> Ids:
    if a.tokenizer.digest == b.tokenizer.digest:
        return Ids({}, {}, {})
    return _ids_between(a.token_ids, b.token_ids)


def _ids_between(a: dict[str, int], b: dict[str, int]) -> Ids:
    ours, theirs = (dict(sorted((n, t) for t, n in each.items())) for each in (a, b))
    return Ids(
        {n: (token, theirs[n]) for n, token in ours.items() if theirs.get(n, token) != token},
        {n: token for n, token in ours.items() if n not in theirs},
        {n: token for n, token in theirs.items() if n not in ours},
    )


def split_otherwise(a: Model, b: Model, ids: Ids) -> int | None:
    """The first sample text that they cut into other tokens, though both have those tokens."""

    pairs = zip(a.tokenizer.encoding.samples, b.tokenizer.encoding.samples, strict=True)
    return next((n for n, (x, y) in enumerate(pairs) if ids.are_other_pieces(x, y)), None)


def _split_otherwise_beside(a: TokenizerReading, b: TokenizerReading, ids: Ids) -> str | None:
    """The first added token of both beside which they cut a text differently."""
    ours, theirs = a.beside_added, b.beside_added
    return next((t for t in ours if t in theirs and ids.are_other_pieces(ours[t], theirs[t])), None)


def written_differences(a: Model, b: Model) -> Iterator[SettingDiff | Skipped]:
    """Going by what is stored, as one of them has no files that transformers could load."""
    ours, theirs = a.vocabulary, b.vocabulary
    if not (ours and ours.ids and theirs and theirs.ids):
        if any(each and each.ids for each in (ours, theirs)):
            lacking = b if ours and ours.ids else a
            why = "ckptdiff cannot read that of {}" if lacking.has_tokenizer else "{} has none"
            yield Skipped("the tokenizer", why.format(lacking.name))
        return
    ids = _ids_between(ours.ids, theirs.ids)
    if not (ours.complete and theirs.complete):
        yield Skipped("the tokenizer", "ckptdiff cannot read the whole vocabulary of both")
        ids = Ids(
            ids.changed, ids.only_a if theirs.complete else {}, ids.only_b if ours.complete else {}
        )
    yield from _of_ids(ids)
    for role in ("bos_token", "eos_token"):
        x, y = ours.special.get(role), theirs.special.get(role)
        if x and y and x != y and ours.id_of(role) != theirs.id_of(role):
            yield SettingDiff(TOKENIZER_CONFIG, role, x, y, _ROLES[role])
    for field, where, *adds in (
        ("add_bos_token", "starts", ours.adds_start, theirs.adds_start),
        ("add_eos_token", "ends", ours.adds_end, theirs.adds_end),
    ):
        if set(adds) == {True, False}:
            effect = f"every text {where} with other tokens"
            yield SettingDiff(TOKENIZER, field, adds[0], adds[1], effect)
    if ours.stops is None and theirs.stops is not None:
        yield from _of_stops(a, ours, theirs.stops, is_first=True)
    elif theirs.stops is None and ours.stops is not None:
        yield from _of_stops(b, theirs, ours.stops, is_first=False)
    if ours.merges and theirs.merges and _merges(ours) != _merges(theirs):
        x, y = (count(len(each), "merge") for each in (ours.merges, theirs.merges))
        y += " in another order" if x == y else ""
        yield SettingDiff(TOKENIZER, "merges", x, y, "the two tokenize text differently")
    yield from written_template_differences(a.environment, ours.template, theirs.template)


def _of_stops(
    model: Model, vocabulary: Vocabulary, others: frozenset[int], is_first: bool
) -> Iterator[SettingDiff]:
    """The model's stop tokens beside another format's. Its end token is compared as a role."""
    stated = as_ids((model.json(GENERATION_CONFIG) or {}).get("eos_token_id"))
    tokens = {n: token for token in vocabulary.added if (n := vocabulary.ids[token]) in stated}
    # Some also list the token that opens the next turn, which an answer never reaches.
    template, end = str(vocabulary.template), vocabulary.id_of("eos_token")
    in_turns = {
        n
        for n, token in tokens.items()
        if token in template or (n == end and "eos_token" in template)
    }
    lost = (in_turns or set(tokens)) - others - {end}
    if lost and in_turns.isdisjoint(others):
        kept = [n for n in stated if n not in lost]
        x, y = (stated, kept) if is_first else (kept, stated)
        yield SettingDiff(GENERATION_CONFIG, "eos_token_id", x, y, "one side may never stop")


def written_template_differences(environment: Environment, *texts: object) -> Iterator[SettingDiff]:
    """Of A's and B's chat template as they are stored. Lists of named ones are not compared."""
    if texts[0] != texts[1] and not any(isinstance(each, list) for each in texts):
        digests = (environment.template_digest(str(each)) if each else "" for each in texts)
        yield from _of_templates("default", *(Template(digest=d) if d else None for d in digests))


def _merges(vocabulary: Vocabulary) -> list[str]:
    """A space inside a token is spelled as the converter does, to keep the two halves apart."""
    return [
        each
        if isinstance(each, str)
        else " ".join(str(half).replace(" ", "\u0120") for half in each)
        for each in vocabulary.merges or ()
    ]


def _of_ids(ids: Ids) -> Iterator[SettingDiff]:
    if ids.changed:
        shown = list(ids.changed.items())[:_MOST_LISTED]
        x, y = ({str(n): pair[side] for n, pair in shown} for side in (0, 1))
        effect = f"{count(len(ids.changed), 'id')} stand for other tokens"
        yield SettingDiff(TOKENIZER, "vocab", x, y, f"{effect}, so the model gets different input")
    if ids.only_a or ids.only_b:
        extra = {"A": list(ids.only_a.values()), "B": list(ids.only_b.values())}
        effect = "; ".join(f"{count(len(t), 'token')} only in {s}" for s, t in extra.items() if t)
        listed = (tokens[:_MOST_LISTED] for tokens in extra.values())
        yield SettingDiff(TOKENIZER, "added_tokens", next(listed), next(listed), effect)


def tokenizer_differences(a: Model, b: Model) -> Iterator[SettingDiff]:
    """Going by what transformers makes of their files."""
    ours, theirs, ids = a.tokenizer, b.tokenizer, ids_of(a, b)
    yield from _of_ids(ids)
    for field, where, first, second in (
        ("add_bos_token", "starts", ours.encoding.before, theirs.encoding.before),
        ("add_eos_token", "ends", ours.encoding.after, theirs.encoding.after),
    ):
        if first != second:
            field = "post_processor" if first and second else field
            yield SettingDiff(
                TOKENIZER, field, first, second, f"every text {where} with other tokens"
            )
    if (sample := split_otherwise(a, b, ids)) is not None:
        effect = f"the same text is split into different tokens, such as {SAMPLE_TEXTS[sample]!r}"
        encoded = (each.encoding.samples[sample] for each in (ours, theirs))
        yield SettingDiff(TOKENIZER, "encoding", next(encoded), next(encoded), effect)
    elif token := _split_otherwise_beside(ours, theirs, ids):
        effect = f"text beside an added token is split differently, as in {text_around(token)!r}"
        encoded = (each.beside_added[token] for each in (ours, theirs))
        field = "encoding_beside_added_tokens"
        yield SettingDiff(TOKENIZER, field, next(encoded), next(encoded), effect)
    elif not ids.changed and ours.encoding.samples == theirs.encoding.samples:
        for one, other in zip(ours.decoded, theirs.decoded, strict=True):
            if one != other:
                yield SettingDiff(TOKENIZER, "decoding", one, other, "the same ids give other text")
                break
    if ours.marks_segments != theirs.marks_segments and any(map(_embeds_segments, (a, b))):
        marks = ("returned" if each.marks_segments else "not returned" for each in (ours, theirs))
        effect = "without them the model cannot tell the two texts of a pair apart"
        yield SettingDiff(TOKENIZER_CONFIG, "token_type_ids", next(marks), next(marks), effect)
    yield from _of_special_tokens(a, b, ids)
    for field, effect in _OPTIONS.items():
        if ours.options.get(field) != theirs.options.get(field):
            values = ours.options.get(field), theirs.options.get(field)
            yield SettingDiff(TOKENIZER_CONFIG, field, *values, effect)
    for name in {**ours.templates, **theirs.templates}:
        yield from _of_templates(name, ours.templates.get(name), theirs.templates.get(name))


def _embeds_segments(model: Model) -> bool:
    sizes = (n for f, n in flat_fields(model.config).items() if leaf(f) == "type_vocab_size")
    return any(type(size) is int and size > 1 for size in sizes)


def _of_special_tokens(a: Model, b: Model, ids: Ids) -> Iterator[SettingDiff]:
    ours, theirs, file = a.tokenizer, b.tokenizer, TOKENIZER_CONFIG
    named = set()
    for role in sorted({*ours.roles, *theirs.roles}):
        if (x := ours.roles.get(role)) != (y := theirs.roles.get(role)):
            named |= {x, y}
            effect = _ROLES.get(role, "another token has this role")
            yield SettingDiff(
                file, role, x, y, effect if x and y else "only one side has this role"
            )
    named |= {*ids.only_a.values(), *ids.only_b.values()}
    named |= {token for pair in ids.changed.values() for token in pair}
    only_a, only_b = (
        sorted(set(x.special) - set(y.special) - named)[:_MOST_LISTED]
        for x, y in ((ours, theirs), (theirs, ours))
    )
    if only_a or only_b:
        effect = "skip_special_tokens drops these on one side only"
        yield SettingDiff(file, "special_tokens", only_a, only_b, effect)


def _of_templates(
    name: str, a: Template | None = None, b: Template | None = None
) -> Iterator[SettingDiff]:
    field = "chat_template" if name == "default" else f"chat_template.{name}"
    if a is None or b is None:
        effect = f"{'B' if a else 'A'} has none, so apply_chat_template raises"
        yield SettingDiff(CHAT_TEMPLATE, field, a and "a template", b and "a template", effect)
    elif a.refusal != b.refusal:
        effect = f"apply_chat_template raises for {'A' if a.refusal else 'B'}"
        yield SettingDiff(CHAT_TEMPLATE, field, a.refusal or "sound", b.refusal or "sound", effect)
    elif a.rendered and b.rendered and a.rendered != b.rendered:
        shared = takewhile(bool, map(str.__eq__, a.rendered, b.rendered))
        start = max(sum(shared) - 20, 0)
        x, y = (text[start : start + 200] for text in (a.rendered, b.rendered))
        yield SettingDiff(CHAT_TEMPLATE, field, x, y, "a chat is formatted differently")
    elif a.digest != b.digest:
        effect = "chats may be formatted differently; --run shows how"
        if a.rendered:
            effect = (
                "a plain chat is formatted the same; one with tools or a system prompt may not be"
            )
        x, y = (f"template {each.digest[:8]}" for each in (a, b))
        yield SettingDiff(CHAT_TEMPLATE, field, x, y, effect)
