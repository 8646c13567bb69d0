"""Two tokenizers, compared by what they do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from ckptdiff.comparator.side_files.reading import Reading
from ckptdiff.core.names import count
from ckptdiff.core.results import SettingDiff
from ckptdiff.judges.readings import SAMPLE_TEXTS, Template

TOKENIZER, TEMPLATE = "tokenizer.json", "chat_template.jinja"
_MOST_LISTED = 20
_OPTIONS = {
    "padding_side": "batches are padded on the other side",
    "truncation_side": "long texts are cut at the other end",
    "model_max_length": "long texts are cut at another length",
}
_ROLES = {
    "eos_token": "servers that ask the tokenizer stop on another token",
    "pad_token": "batches are padded with another token",
}


@dataclass(frozen=True)
class Ids:
    changed: dict[int, tuple[str, str]]  # A's token, and B's
    only_a: dict[int, str]
    only_b: dict[int, str]


def ids_of(a: Reading, b: Reading) -> Ids:
    if a.tokenizer.digest == b.tokenizer.digest:
        return Ids({}, {}, {})
    ours, theirs = (dict(sorted((n, t) for t, n in each.vocabulary.items())) for each in (a, b))
    return Ids(
        {n: (token, theirs[n]) for n, token in ours.items() if theirs.get(n, token) != token},
        {n: token for n, token in ours.items() if n not in theirs},
        {n: token for n, token in theirs.items() if n not in ours},
    )


def split_otherwise(a: Reading, b: Reading, ids: Ids) -> int | None:
    """The first sample text that they cut into other tokens, though both have those tokens."""
    one_sided = {*ids.changed, *ids.only_a, *ids.only_b}
    pairs = zip(a.tokenizer.encoding.samples, b.tokenizer.encoding.samples, strict=True)
    return next(
        (n for n, (x, y) in enumerate(pairs) if x != y and one_sided.isdisjoint([*x, *y])), None
    )


def tokenizer_differences(a: Reading, b: Reading) -> Iterator[SettingDiff]:
    ours, theirs, ids = a.tokenizer, b.tokenizer, ids_of(a, b)
    if ids.changed:
        shown = list(ids.changed.items())[:_MOST_LISTED]
        x, y = ({str(n): pair[side] for n, pair in shown} for side in (0, 1))
        effect = f"{count(len(ids.changed), 'id')} stand for other tokens"
        yield SettingDiff(TOKENIZER, "vocab", x, y, f"{effect}, so text turns into other input")
    if ids.only_a or ids.only_b:
        extra = {"A": list(ids.only_a.values()), "B": list(ids.only_b.values())}
        effect = "; ".join(f"{count(len(t), 'token')} only in {s}" for s, t in extra.items() if t)
        listed = (tokens[:_MOST_LISTED] for tokens in extra.values())
        yield SettingDiff(TOKENIZER, "added_tokens", next(listed), next(listed), effect)
    for field, where, first, second in (
        ("add_bos_token", "starts", ours.encoding.before, theirs.encoding.before),
        ("add_eos_token", "ends", ours.encoding.after, theirs.encoding.after),
    ):
        if first != second:
            field = "post_processor" if first and second else field
            yield SettingDiff(TOKENIZER, field, first, second, f"every text {where} otherwise")
    if (sample := split_otherwise(a, b, ids)) is not None:
        effect = f"the same text is cut into other tokens, such as {SAMPLE_TEXTS[sample]!r}"
        encoded = (each.encoding.samples[sample] for each in (ours, theirs))
        yield SettingDiff(TOKENIZER, "encoding", next(encoded), next(encoded), effect)
    elif not ids.changed and ours.encoding.samples == theirs.encoding.samples:
        for one, other in zip(ours.decoded, theirs.decoded, strict=True):
            if one != other:
                yield SettingDiff(TOKENIZER, "decoding", one, other, "the same ids give other text")
                break
    yield from _of_special_tokens(a, b, ids)
    for field, effect in _OPTIONS.items():
        if ours.options.get(field) != theirs.options.get(field):
            values = ours.options.get(field), theirs.options.get(field)
            yield SettingDiff("tokenizer_config.json", field, *values, effect)
    for name in {**ours.templates, **theirs.templates}:
        yield from _of_templates(name, ours.templates.get(name), theirs.templates.get(name))


def _of_special_tokens(a: Reading, b: Reading, ids: Ids) -> Iterator[SettingDiff]:
    ours, theirs, file = a.tokenizer, b.tokenizer, "tokenizer_config.json"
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


def _of_templates(name: str, a: Template | None, b: Template | None) -> Iterator[SettingDiff]:
    field = "chat_template" if name == "default" else f"chat_template.{name}"
    if a is None or b is None:
        effect = f"{'B' if a else 'A'} has none, so apply_chat_template raises"
        yield SettingDiff(TEMPLATE, field, a and "a template", b and "a template", effect)
    elif a.refusal != b.refusal:
        effect = f"apply_chat_template raises for {'A' if a.refusal else 'B'}"
        yield SettingDiff(TEMPLATE, field, a.refusal or "sound", b.refusal or "sound", effect)
    elif a.rendered and b.rendered and a.rendered != b.rendered:
        shared = takewhile(bool, map(str.__eq__, a.rendered, b.rendered))
        start = max(sum(shared) - 20, 0)
        x, y = (text[start : start + 200] for text in (a.rendered, b.rendered))
        yield SettingDiff(TEMPLATE, field, x, y, "a chat is laid out otherwise")
    elif a.digest != b.digest:
        effect = "chats may be laid out otherwise; --run shows how"
        if a.rendered:
            effect = (
                "a plain chat is laid out alike, but one with tools or a system text may not be"
            )
        x, y = (f"template {each.digest[:8]}" for each in (a, b))
        yield SettingDiff(TEMPLATE, field, x, y, effect)
