"""What a copy computes also depends on its settings, its tokenizer and its processor."""

from __future__ import annotations

import re
from dataclasses import replace

from ckptdiff.comparison import Comparison
from ckptdiff.comparison.settings import differences_in, of_tokenizers, settings_between
from ckptdiff.convert.lora import Merge
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import as_ids, label_names, leaf
from ckptdiff.core.findings import Fix, Severity
from ckptdiff.core.names import listing
from ckptdiff.core.results import SettingDiff
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Skipped, advice
from ckptdiff.diagnosis.config_fix import as_flags, shown
from ckptdiff.diagnosis.labels import has_classes, reordered
from ckptdiff.diagnosis.needs import RELATED_SOURCE, needs
from ckptdiff.diagnosis.shared_rules import SOURCE_SETTINGS, export_again
from ckptdiff.diagnosis.tokens import renumbered, token_table
from ckptdiff.loaders.members import MODULES, SENTENCE_FILES
from ckptdiff.loaders.side_files import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
)
from ckptdiff.model import Model

# A difference is an error, unless it is listed here. Exporters set these as they please, or the
# weights show the same.
_NOTES = re.compile(r"(padding|truncation)_side|model_max_length|pad_token|.*vocab_size")
# These matter only for some inputs. A length among the rotary settings changes every position.
_WARNINGS = re.compile(
    r"(?!.*rope).*(position_embeddings|positions|n_ctx|context_length|max_seq_length|model_type)"
    r"|decoding|encoding_beside_added_tokens"
)
_SET_BY_A_MERGE = re.compile(r".*vocab_size|tie_word_embeddings|model_type")
_WHOLE_FILES = ("tokenizer", "processor", "config")
_MOST_FACTS, _MOST_CHARACTERS = 6, 80


@needs(RELATED_SOURCE)
def check(case: Case) -> Effects:
    comparison = case.with_source
    found = [] if case.foreign_format else list(comparison.settings)
    for member, inner in comparison.members.items():
        apart = differences_in(inner.settings)
        found += [replace(each, file=f"{member}/{each.file}") for each in apart]
    of_tokens = [
        each for each in differences_in(found) if each.file in (TOKENIZER, TOKENIZER_CONFIG)
    ]
    if of_tokens and (how := renumbered(comparison.b.vocabulary, comparison.a.vocabulary)):
        found = [each for each in found if each not in of_tokens]
        yield _another_tokenizer(case, comparison, of_tokens, how)
    groups: dict[tuple[Severity, str], list[SettingDiff]] = {}
    for each in found:
        if isinstance(each, Skipped):
            yield each
        elif each.field in _WHOLE_FILES and each.b is not None:
            why = f"it is {each.b!r} here, and {each.a!r} in the source"
            yield Skipped(f"the {each.field}", why if each.a else f"{comparison.a.name} has none")
        else:
            groups.setdefault((_severity(case, comparison, each), each.file), []).append(each)
    for (severity, _), group in groups.items():
        yield from _reported(case, comparison, group, severity)


def _another_tokenizer(
    case: Case, comparison: Comparison, group: list[SettingDiff], how: str
) -> Diagnosis:
    """Whatever else differs between the two follows from that."""
    source = comparison.a
    ours, theirs = (
        each.vocabulary.size if each.vocabulary else 0 for each in (comparison.b, source)
    )
    rows = table[1] if case.has_model and (table := token_table(case)) else 0
    # The copy may have been made to put right a tokenizer that the trainer saved by mistake.
    only_theirs_fits = theirs <= rows < ours or theirs == rows != ours
    effect = "The model gets the wrong tokens as input, so its output is nonsense."
    remedy = _copy_files(TOKENIZER, source)
    if not only_theirs_fits:
        effect = "The model was trained with only one of them, and talks nonsense with the other."
        remedy = f"unless that one is the wrong one, {remedy}"
    exporter = case.checkpoint.format.exporter
    can_take = only_theirs_fits and not (exporter or source.converter.needs_example or source.base)
    return SOURCE_SETTINGS.found(
        f"Its tokenizer is not that of {source.name}: {how}. {effect}",
        export_again(case) if exporter else advice(remedy),
        fields=[each.field for each in group],
        edits={},
        only_additions=False,
        tokenizer_from=source.name if can_take else None,
    )


def check_against(case: Case) -> Effects:
    """For a format that has no config to check. A fine-tune may change a setting on purpose."""
    reference = case.reference
    if (
        case.stored.converter.needs_example
        and reference
        and not (case.options.source or case.incomplete)
    ):
        described = replace(reference, given={})
        comparison = Comparison(described, case.model, case.options.workers)
        found = settings_between(comparison.a, comparison.b)
        apart = [each for each in differences_in(found) if each.file == CONFIG]
        yield from _reported(case, comparison, apart, "warning") if apart else ()


def _severity(case: Case, comparison: Comparison, each: SettingDiff) -> Severity:
    source, copy, field = comparison.a, comparison.b, each.field
    if _NOTES.fullmatch(field) or _is_expected(case, comparison, each):
        return "note"
    excused = field in (*source.conversion.excused, *copy.conversion.excused)
    if excused or _WARNINGS.fullmatch(field) or field in _WHOLE_FILES:
        return "warning"
    if each.file == TOKENIZER_CONFIG:  # transformers goes by the generation config, as servers do
        return "error" if copy.conversion.vocabulary or source.conversion.vocabulary else "warning"
    if each.file in (GENERATION_CONFIG, CHAT_TEMPLATE) or (field == "added_tokens" and not each.a):
        return "warning"
    # PEFT saves no config, so the base's may not be the one that was trained with.
    if each.file == CONFIG and source.base and not copy.converter.needs_example:
        reads_pad = leaf(field) == "pad_token_id" and _computes_with_pad(case, source)
        return "error" if reads_pad and None not in (each.a, each.b) else "warning"
    return "error"


def _is_expected(case: Case, comparison: Comparison, each: SettingDiff) -> bool:
    if leaf(each.field) == "tie_word_embeddings":  # Switch and UDOP scale their output by it
        return not (case.has_transformers_model and case.view.model.forward_reads(each.field))
    if each.field == "problem_type":  # a classifier sets it in its first step with labels
        return each.a is None and comparison.a.base is not None
    if each.field == "id2label":
        return each.a is None or not (case.has_model and has_classes(case.blueprint))
    if each.field == "eos_token_id" and each.file == GENERATION_CONFIG:
        return set(as_ids(each.a)) < set(as_ids(each.b))
    # Training may append the end token to each text. A prompt must not get it, as in the base.
    base = comparison.a.base
    if each.field == "add_eos_token" and not each.b and base and base.has_tokenizer:
        return each.field not in (
            d.field for d in differences_in(of_tokenizers(base, comparison.b))
        )
    return False


def _computes_with_pad(case: Case, source: Model) -> bool:
    """A decoder's classifier finds the end of each text by it, and some count positions from it."""
    return "score.weight" in source.tensors or (
        case.has_transformers_model and case.view.model.pad_affects_positions()
    )


def _from_training(comparison: Comparison, group: list[SettingDiff], severity: Severity) -> Config:
    """The settings of a merge that its adapter does not record, and that a new merge must keep."""
    if comparison.a.base is None or comparison.b.converter.needs_example or severity == "error":
        return {}
    return {
        each.field: each.b
        for each in group
        if each.file == CONFIG and each.b is not None and each.field not in _WHOLE_FILES
        if not _SET_BY_A_MERGE.fullmatch(leaf(each.field))
    }


def _reported(
    case: Case, comparison: Comparison, group: list[SettingDiff], severity: Severity
) -> Effects:
    by_effect: dict[str, list[str]] = {}
    for fact, effect in (_fact(comparison, each) for each in group[:_MOST_FACTS]):
        by_effect.setdefault(effect, []).append(fact)
    facts = [f"{listing(each, _MOST_FACTS)}: {effect}" for effect, each in by_effect.items()]
    edits = {each.field: each.a for each in group if each.file == CONFIG}
    yield SOURCE_SETTINGS.found(
        f"Unlike in {comparison.a.name}, {'; '.join(facts)}.",
        None if severity == "note" else _remedy(case, comparison, group, severity),
        severity=severity,
        fields=[each.field for each in group],
        edits=edits,
        keep=_from_training(comparison, group, severity),
        only_additions=all(
            each.a in (None, []) or each.field == "special_tokens" for each in group
        ),
    )


def _fact(comparison: Comparison, each: SettingDiff) -> tuple[str, str]:
    """What the copy has, and what that does."""
    if each.field in _WHOLE_FILES:
        return f"it has no {each.field}", "there is none to load"
    if each.field == "added_tokens":
        own, tokens = (comparison.a, each.a) if each.a else (comparison.b, each.b)
        ids = own.vocabulary.ids if own.vocabulary else {}
        named = [f"{t!r} (id {ids[t]})" if t in ids else repr(t) for t in tokens]
        # The comparison lists only the first of them.
        shown_tokens = f"{', '.join(named[:3])} and more" if named[3:] else listing(named)
        fact = f"its tokenizer {'lacks' if each.a else 'has'} {shown_tokens}"
        return fact, "a prompt with such a token is tokenized differently than in training"
    if each.field == "encoding_beside_added_tokens":
        return "its tokenizer has other options", each.effect
    if each.field == "vocab":
        first = next(iter(each.a))
        return f"id {first} is {each.b[first]!r} in place of {each.a[first]!r}", each.effect
    if each.field == "eos_token_id" and (lost := set(as_ids(each.a)) - set(as_ids(each.b))):
        return f"{each.field} lacks {sorted(lost)}", "generation may never stop"
    if each.file == CHAT_TEMPLATE:
        has = "no" if each.b is None else "a" if each.a is None else "another"
        return f"it has {has} chat template", "chats may be formatted differently than in training"
    if each.field == "id2label":
        names = [label_names(model.config) for model in (comparison.b, comparison.a)]
        if swapped := reordered(*names):
            return f"the classes are in another order ({swapped} there)", each.effect
    ours, theirs = (shown(value)[:_MOST_CHARACTERS] for value in (each.b, each.a))
    here, there = (model.stored_name(each.field) for model in (comparison.b, comparison.a))
    if here != there:
        return f"{here} is {ours}, where the source has {there} {theirs}", each.effect
    return f"{each.field} is {ours}, not {theirs}", each.effect


def _remedy(
    case: Case, comparison: Comparison, group: list[SettingDiff], severity: Severity
) -> Fix:
    file, source = group[0].file, comparison.a
    if case.checkpoint.format.exporter:
        if all(each.field in comparison.b.conversion.excused for each in group):
            return advice("compare the two models' answers; this format may not store that")
        return export_again(case)
    if file == CONFIG and source.base and severity != "error":
        return advice(
            "if training changed that, nothing needs to be done: PEFT does not save the config"
        )
    if file == CONFIG:
        flags = as_flags({each.field: each.a for each in group})
        return advice(f"unless that was meant, repair with {flags}")
    return advice(f"unless that was meant, {_copy_files(file, source)}")


def _copy_files(file: str, source: Model) -> str:
    files = "the tokenizer's files" if file in (TOKENIZER, TOKENIZER_CONFIG) else file
    files = SENTENCE_FILES if file == MODULES else files
    merge = source.conversion
    place = f"{merge.adapter} or its base" if isinstance(merge, Merge) else source.name
    return f"copy {files} from {place}"
