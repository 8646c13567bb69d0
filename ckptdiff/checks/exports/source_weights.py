from __future__ import annotations

import math
import statistics
from collections.abc import Collection

from ckptdiff.comparison import Comparison
from ckptdiff.comparison.gaps import Gap
from ckptdiff.comparison.patterns import in_a_sentence
from ckptdiff.comparison.quantizers import may_be_meant, transformation
from ckptdiff.comparison.ties import is_vocabulary_matrix
from ckptdiff.comparison.value_order import formats_without_order, out_of_order
from ckptdiff.convert.lora import Merge
from ckptdiff.core.dtypes import BFLOAT16, FLOAT16
from ckptdiff.core.names import brief, count, listing
from ckptdiff.diagnosis import Case, Effects, Known, Skipped, advice, undecided
from ckptdiff.diagnosis.needs import RELATED_SOURCE, needs
from ckptdiff.diagnosis.shared_rules import SOURCE_DIFFERS, export_again
from ckptdiff.diagnosis.unpaired import extra_tensors, lost_tensors, report_extra, report_lost
from ckptdiff.loaders.members import is_sentence_model

_CALIBRATION_REACH = 3.0  # times the rounding error: GPTQ passes one column's error on to others
_TRAINING_REACH = 0.5  # in relative L2
_MOST_FINDINGS = 8
_TRAINED_BESIDE = undecided(
    {
        "those were trained beside the adapter": "keep this model, as the adapter lacks them",
        "not": "merge the adapter into its base again",
    }
)


def check_kinship(case: Case) -> Effects:
    """Another model altogether would differ in everything, and deserves one finding."""
    comparison = case.with_source
    found, name = comparison.weights, (comparison.a.base or comparison.a).name
    alike = found.alike + len({*comparison.a.left_out, *comparison.b.left_out})
    sizes = [len(found.pairs) + len(alone) for alone in (found.only_b, found.only_a)]
    if 2 * alike < min(sizes):
        yield Known(another_model=True)
        yield SOURCE_DIFFERS.found(
            f"It is another kind or size of model than {name}: only {alike:,} of its "
            f"{count(sizes[0], 'tensor')} have a partner of the same shape there.",
            advice("give the model that it came from as --source"),
        )


@needs(RELATED_SOURCE)
def check(case: Case) -> Effects:
    comparison = case.with_source
    found = comparison.weights
    yield from comparison.left_out
    yield Known(notices=comparison.b.conversion.notices)
    for loss in comparison.b.conversion.losses:
        step = advice("compare the two models' scores before you serve this one")
        yield SOURCE_DIFFERS.found(f"{loss}.", step, severity="warning")
    names = [name for name in found.pairs if name not in case.known.differences_explained]
    gaps, every = comparison.gaps(names), comparison.gaps(found.pairs)
    case.values.take_over({found.pairs[n].b: gap.scan for n, gap in every.items() if gap.scan})
    reshaped = [n for n in names if found.pairs[n][0].shape != found.pairs[n][1].shape]
    if unread := set(names).difference(gaps, reshaped):
        yield Known(undecidable=[f"{brief(comparison.labels(unread))} could not be read"])
    # A NaN has a finding of its own, but still makes the copy another model.
    off = {name: gap for name, gap in gaps.items() if not gap.explained}
    lost, extra = lost_tensors(case, comparison), extra_tensors(case, comparison)
    yield from _of_lost_members(case, comparison)
    if markers := [name for name in lost if not found.only_a[name].numel]:
        lost = [name for name in lost if name not in markers]
        said = "an empty tensor, which marks a setting"
        hint = "; for v_pred, the scheduler needs prediction_type v_prediction"
        yield Skipped(
            brief(markers), f"in the source it is {said}{hint if 'v_pred' in markers else ''}"
        )
    if why := comparison.not_undone:
        if unlike := [*comparison.labels([*off, *reshaped]), *lost, *extra]:
            unmatched = f"{count(len(unlike), 'tensor')} of it cannot be matched: {brief(unlike)}"
            yield Known(undecidable=[f"{why}, and {unmatched}"])
        off, reshaped, lost, extra = {}, [], [], []
    moved, why = _moved_on_purpose(comparison, off)
    if moved:
        yield Known(undecided=[f"{why}: {brief(comparison.labels(moved))}"])
    if not (off or comparison.a.base or case.known.undecidable):
        yield from _of_value_order(case, comparison, gaps)
    for head in found.tied.keys() & off.keys():
        yield SOURCE_DIFFERS.found(
            f"It has no {head}, and uses {found.labels[found.tied[head]]} for that too; but in "
            f"{comparison.a.name} the two differ.",
            advice("export it with the head untied; llama.cpp always ties some, such as Gemma's"),
            tensors=[head],
        )
    rest = {name: gap for name, gap in off.items() if name not in moved and name not in found.tied}
    if statistics_of_norms := _moved_statistics(comparison, rest):
        rest = {name: gap for name, gap in rest.items() if name not in statistics_of_norms}
        said = (
            f"The running statistics of its BatchNorm layers are not the base's "
            f"({brief(comparison.labels(statistics_of_norms), 2)}). They move in training, and the "
            "adapter does not hold them, so merging again would lose them"
        )
        yield Known(undecidable=[said])
    yield from _changed(case, comparison, rest)
    yield from _misshapen(case, comparison, reshaped)
    yield from report_lost(case, comparison, lost) if lost else ()
    yield from report_extra(case, comparison, extra) if extra else ()
    for member, inner in comparison.members.items():
        yield from _of_a_member(case, member, inner)
    yield Known(compared_with_source=True)


def _of_lost_members(case: Case, comparison: Comparison) -> Effects:
    """A format of one file has them among its own tensors, under whatever names."""
    source = comparison.a
    if not (case.checkpoint.format.exporter and is_sentence_model(source.folder)):
        return
    spare = {tensor.shape for tensor in comparison.weights.only_b.values()}
    shapes = {
        n: {t.shape for t in m.tensors.values()}
        for n, m in source.members.items()
        if m.weights(values=False)
    }
    if lost := [name for name in shapes if spare.isdisjoint(shapes[name])]:
        yield SOURCE_DIFFERS.found(
            f"It lacks {listing(lost)}, which {source.name} applies after pooling, so its "
            "embeddings differ.",
            advice("convert it with --sentence-transformers-dense-modules, where that is offered"),
        )


def _of_a_member(case: Case, member: str, comparison: Comparison) -> Effects:
    found = comparison.weights

    if unlike := {*found.pairs, *found.only_a, *found.only_b} - comparison.copied:
        yield SOURCE_DIFFERS.found(
            f"The module {member} has other weights than {comparison.a.name}: {brief(unlike)}.",
            advice(f"copy {comparison.a.name} in its place"),
            tensors=[f"{member}/{name}" for name in unlike],
        )


def _of_value_order(case: Case, comparison: Comparison, names: Collection[str]) -> Effects:
    """Quantization can be coarser than a fine-tune, so that no distance tells it from its base."""
    pairs = {name: comparison.weights.pairs[name] for name in names}
    if not (unordered := out_of_order(pairs)):
        if formats := formats_without_order(pairs):
            why = f"in {listing(formats)}, the export of a light fine-tune looks like its base's"
            yield Skipped("small changes to the weights", why)
        return
    fact = (
        f"The weights are close to those of {comparison.a.name}, but rounding them does not "
        f"give {brief(comparison.labels(unordered))}. Either another checkpoint was exported, "
        "such as the base model or another step, or the quantizer moves weights on purpose"
    )
    if all(comparison.weights.pairs[name].is_calibrated for name in unordered):
        yield Known(undecided=[f"{fact}, as GPTQ does"])
    else:
        reasons = [f"{fact}, which is unusual for this format"]
        # A run can prove it another model, but close outputs on one sample would not clear it.
        yield Known(undecidable=reasons) if case.options.runner else Known(undecided=reasons)


def _moved_on_purpose(comparison: Comparison, off: dict[str, Gap]) -> tuple[list[str], str]:
    pairs, transformed = comparison.weights.pairs, transformation(comparison)
    meant = [name for name in off if transformed and may_be_meant(comparison, name)]
    if transformed == "rotated":
        return meant, "Its quantizer rotated the weights"
    if transformed:
        layers = [name for name in meant if not is_vocabulary_matrix(name, pairs[name].a)]
        return layers, "Its norms differ, as when AWQ or SmoothQuant rescales channels"
    # A bfloat16 source is coarser than that step, so no rounding to float16 moves it.
    is_float16 = all(pairs[n].b.dtype is FLOAT16 and pairs[n].a.dtype is not BFLOAT16 for n in off)
    is_tiny = all(gap.distance < FLOAT16.half_step for gap in off.values())
    if comparison.b.converter.needs_example and is_float16 and is_tiny:
        return list(off), (
            "Either an adapter was merged into a float16 copy of the base, or a nearby step was "
            "exported: the weights are within one step of float16, but not rounded just once"
        )
    near = [
        name
        for name, gap in off.items()
        if (pairs[name].is_calibrated or pairs[name].is_one_format) and not comparison.match(name)
        if gap.distance < min(_CALIBRATION_REACH * gap.allowed, 0.7) and gap.worst_row < 0.9
    ]
    if near and all(pairs[name].is_one_format for name in near):
        return near, "Both have one format, and differ as two steps or two quantizers would"
    return near, "A calibrated quantizer moves weights further than rounding does"


def _outside_the_adapter(comparison: Comparison, names: Collection[str]) -> bool:
    merge = comparison.a.conversion
    return isinstance(merge, Merge) and {*merge.targets, *merge.saved}.isdisjoint(names)


def _moved_statistics(comparison: Comparison, off: dict[str, Gap]) -> list[str]:
    """Those of a model that was merged in the process that trained its adapter."""
    return [
        name
        for name, gap in off.items()
        if name.endswith((".running_mean", ".running_var", ".num_batches_tracked"))
        if math.isfinite(gap.distance) and _outside_the_adapter(comparison, [name])
    ]


def _changed(case: Case, comparison: Comparison, off: dict[str, Gap]) -> Effects:
    groups: dict[tuple[str, str], list[str]] = {}
    for name, gap in off.items():
        match = comparison.match(name)
        kind = match.kind if match else "rows" if gap.bad_rows else "other"
        groups.setdefault((kind, match.words if match else ""), []).append(name)
    listed = list(groups.items())
    if len(listed) > _MOST_FINDINGS:
        rest = [name for _, names in listed[_MOST_FINDINGS - 1 :] for name in names]
        listed[_MOST_FINDINGS - 1 :] = [(("other", ""), rest)]
    for (kind, _), names in listed:
        like_training = kind == "other" and all(off[n].distance < _TRAINING_REACH for n in names)
        yield SOURCE_DIFFERS.found(
            _sentence(kind, comparison, {name: off[name] for name in names}),
            _TRAINED_BESIDE
            if like_training and _outside_the_adapter(comparison, names)
            else export_again(case),
            tensors=comparison.labels(names),
            pattern=None if kind in ("rows", "other") else kind,
            like_training=like_training,
        )


def _sentence(kind: str, comparison: Comparison, gaps: dict[str, Gap]) -> str:
    first, *others = gaps
    labels, source, gap = comparison.labels(gaps), comparison.a.name, gaps[first]
    subject = f"{brief(labels)} {'are' if others else 'is'}"
    if kind == "rows":
        rows = gap.first_bad[0]
        more = f" Also in {brief(labels[1:])}." if others else ""
        return (
            f"{count(gap.bad_rows, 'row')} of {labels[0]} cannot come from {source} by rounding, "
            f"such as row {rows}.{more}"
        )
    if kind == "other":
        distance = statistics.median_high(each.distance for each in gaps.values())
        allowed = max(each.allowed for each in gaps.values())
        explains = f"rounding explains {allowed:.3g}" if allowed else "no rounding explains that"
        most = 2 * len(gaps) > len(comparison.weights.pairs)
        return (
            f"{subject} {distance:.3g} away from {source} in relative L2; {explains}."
            + (" It may come from another checkpoint." if most else "")
            + (
                " If an adapter was merged into it, give that as --adapter."
                if (most and not comparison.a.base)
                else ""
            )
        )
    return in_a_sentence({n: match for n in gaps if (match := comparison.match(n))}, labels, source)


def _misshapen(case: Case, comparison: Comparison, reshaped: list[str]) -> Effects:
    found, source = comparison.weights, comparison.a.name
    if reshaped:
        theirs, ours = found.pairs[reshaped[0]]
        first, *others = labels = comparison.labels(reshaped)
        turned = ", transposed" if comparison.match(reshaped[0]) else ""
        yield SOURCE_DIFFERS.found(
            f"{first} is {list(ours.shape)}, and {list(theirs.shape)} in {source}{turned}."
            + (f" Also of another shape: {brief(others)}." if others else ""),
            export_again(case),
            tensors=labels,
        )
    vocabulary = comparison.a.vocabulary
    tokens = vocabulary.size if vocabulary and vocabulary.complete else None
    short = {n: r for n, r in found.rows.items() if r[1] < min(tokens or r[0], r[0])}
    for table, (their_rows, ours_rows) in list(short.items())[:1]:
        yield SOURCE_DIFFERS.found(
            f"{found.labels[table]} has {ours_rows:,} rows, and {their_rows:,} in "
            f"{source}: the last tokens are lost.",
            export_again(case),
            tensors=comparison.labels(short),
        )
    padded = found.rows.keys() - short.keys()
    translation = comparison.a.translation
    rows = translation.padded_rows if translation else None
    tables = [n for n, t in comparison.b.tensors.items() if is_vocabulary_matrix(n, t)]
    if translation and (kept := [n for n in tables if comparison.b.tensors[n].shape[0] == rows]):
        size = comparison.a.config["vocab_size"]
        effect = f"for {size:,} tokens, so it can write ids that are no tokens"
        yield SOURCE_DIFFERS.found(
            f"It still has the vocabulary padding of {translation.writer}: its embedding has all "
            f"{rows:,} rows"
            + (f" {effect}." if padded else ". --against BASE shows how many are tokens."),
            advice(f"cut the last rows, as ckptdiff repair of {source} does") if padded else None,
            tensors=kept,
            severity="warning" if padded else "note",
        )
    elif padded:
        yield Skipped(
            f"the last rows of {brief(comparison.labels(padded))}", "only one side has them"
        )
