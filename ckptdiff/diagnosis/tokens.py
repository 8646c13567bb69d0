"""Where a model keeps its vocabulary, and the config fields that hold token ids."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from ckptdiff.backends import Blueprint
from ckptdiff.backends.answers import RESERVED_ROWS
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import as_ids, leaf
from ckptdiff.core.names import listing
from ckptdiff.core.settings import is_harmless
from ckptdiff.diagnosis.case import Case
from ckptdiff.diagnosis.shared_rules import FOREIGN_TOKENIZER
from ckptdiff.loaders.side_files import GENERATION_CONFIG
from ckptdiff.loaders.tokenizer import Vocabulary

_SPECIAL_ID = re.compile(r"(pad|bos|eos|decoder_start|forced_bos|forced_eos|sep)_token_id")
MEDIA_INPUTS = ("pixel_values", "input_features", "input_values")
MARKUP = re.compile(r"<.+>|\[.+\]")
_END_MARKER = re.compile(r"<\|?[\w▁]{0,20}(?:end|eot)[\w▁]{0,20}\|?>|</s>")


def token_table(case: Case) -> tuple[str, int] | None:
    """The embedding that token ids index, by the model's name, and the rows stored for it."""
    tables = token_tables(case.blueprint, case.view.found)
    return max(tables, key=lambda table: table[1], default=None)


def token_tables(blueprint: Blueprint, found: dict[str, list[int]]) -> list[tuple[str, int]]:
    sizes = blueprint.vocabulary_fields.values()
    return [
        (alias, found[alias][0])
        for name in blueprint.embeddings
        if not re.search("pos|wpe", name)
        and any(0 <= blueprint.shapes[name][0] - size <= RESERVED_ROWS for size in sizes)
        for alias in blueprint.tie_of.get(name, [name])
        if len(found.get(alias, ())) == 2
    ]


def fills(tokens: int, rows: int) -> bool:
    """Whether the rows beyond a tokenizer's are no more than models are padded with."""
    return tokens >= 0.95 * rows or -(-tokens // 64) * 64 >= rows


def ids_beyond(fields: Config, rows: int) -> Config:
    """The special-token fields that hold an id with no row."""
    return {
        field: value
        for field, value in fields.items()
        if _SPECIAL_ID.fullmatch(leaf(field)) and any(i >= rows for i in as_ids(value))
    }


def stop_ids(case: Case) -> list[int]:
    """A generation config that is present replaces the model's config, even where it is silent."""
    if not case.blueprint.generates:
        return []
    if (generation := case.side_files.json(GENERATION_CONFIG)) is not None:
        return as_ids(generation.get("eos_token_id"))
    stated = (
        case.blueprint.fields.get(f"{s}eos_token_id") for s in ("", "text_config.", "decoder.")
    )
    return next(filter(None, map(as_ids, stated)), [])


def generation_in_config(case: Case, config: Config) -> Config:
    """What generate() takes from a config while there is no generation_config.json."""
    known = case.options.environment.generation_field_names()
    sections = (config.get(name) for name in ("text_config", "generator", "decoder"))
    return {
        field: value
        for section in (*sections, config)
        if isinstance(section, dict)
        for field, value in section.items()
        if field in known
        and value is not None
        and (field == "pad_token_id" or not is_harmless(field, "generation"))
    }


def quoted(tokens: Iterable[str]) -> str:
    return listing([repr(token) for token in tokens], 5)


def renumbered(ours: Vocabulary | None, theirs: Vocabulary | None) -> str | None:
    """How two vocabularies differ, if most of their ids stand for other tokens."""
    if not (ours and theirs and ours.complete and theirs.complete):
        return None
    kept = sum(theirs.ids.get(token) == number for token, number in ours.ids.items())
    if 2 * kept >= min(len(ours.ids), len(theirs.ids)):
        return None
    by_id = {number: token for token, number in ours.ids.items()}
    changed = [(n, by_id[n], t) for t, n in theirs.ids.items() if by_id.get(n, t) != t]
    # Words say more than the reserved tokens that come first.
    words = (each for each in changed if all(t.isalpha() and t[2:] for t in each[1:]))
    first = next(words, min(changed, default=None))
    example = " (id {:,} is {!r} in place of {!r})".format(*first) if first else ""
    sizes = (
        f"it has {ours.size:,} tokens in place of {theirs.size:,}, and "
        if ours.size != theirs.size
        else ""
    )
    return f"{sizes}most ids stand for other tokens{example}"


def has_a_foreign_tokenizer(case: Case) -> bool:
    """Whether a finding says so, or the comparison with the source will. Much follows from it."""
    own, source = case.side_files, case.options.source
    is_reported = case.has_found(FOREIGN_TOKENIZER) and not own.tokenizer
    return is_reported or bool(source and renumbered(own.vocabulary, source.vocabulary))


def end_that_is_no_token(template: str, tokens: Collection[str]) -> str | None:
    """A template's end marker, if the tokenizer has no end of a turn that the template writes."""
    ends = _END_MARKER.findall(template)
    return ends[0] if ends and "eos_token" not in template and not set(ends) & set(tokens) else None


def is_padded(rows: int) -> bool:
    """Padding a token table makes a round number."""
    return not (rows % 8 and rows % 100)
