from __future__ import annotations

import math
import statistics

from ckptdiff.comparison import Comparison
from ckptdiff.comparison.quantizers import transformation
from ckptdiff.convert.lora import Merge
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.findings import Fix
from ckptdiff.core.names import brief, count
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Known, Rule, advice
from ckptdiff.diagnosis.merge_strength import (
    STANDARD_ERRORS,
    TOLERANCE,
    Measured,
    about_once,
    margin_of,
    measure,
)
from ckptdiff.diagnosis.needs import RELATED_SOURCE, needs
from ckptdiff.stats.projection import Projection

_MERGE_AGAIN = "`repair ADAPTER --against BASE --merge-adapter` writes the merged model."
NOT_MERGED = Rule(
    "adapter-not-merged",
    "error",
    "With `--adapter`: the adapter's change, or a part of it, is not in the checkpoint.",
    "The base was saved in place of the merged model, some targets or the `modules_to_save` were "
    "left out, or the adapter was merged into quantized weights, whose rounding takes it out "
    "again.",
    _MERGE_AGAIN,
)
TWICE = Rule(
    "adapter-merged-twice",
    "error",
    "With `--adapter`: the checkpoint is the base plus twice the adapter's change.",
    "The adapter was loaded onto a model that already had it, and merged again.",
    _MERGE_AGAIN,
)
STRENGTH = Rule(
    "adapter-wrong-strength",
    "error",
    "With `--adapter`: the checkpoint has another multiple of the adapter's change than one.",
    "It was merged with another `lora_alpha`, or rsLoRA's scaling was taken for plain LoRA's; or "
    "a nearby step of the same run was merged, whose change points the same way.",
    _MERGE_AGAIN,
)
OTHER_BASE = Rule(
    "adapter-other-base",
    "error",
    "With `--adapter`: no multiple of the adapter's change leads from the source to the "
    "checkpoint.",
    "The adapter was merged into another model, such as the instruct version or a quantized copy; "
    "or another adapter, or another step of this one, was merged.",
    "None: only you know which base the adapter was trained on.",
)
SWALLOWED = Rule(
    "adapter-swallowed",
    "warning",
    "Rounding to 16 bits has swallowed more than a tenth of the adapter's change.",
    "A light fine-tune moves a weight by less than one step of bfloat16, so the sum rounds back to "
    "the base.",
    "Merge with `repair --merge-adapter --dtype float32`, or serve the adapter unmerged.",
)

_FULL_STRENGTH = 0.005  # how far from 1 a strength may be, to count as that


def _base_name(comparison: Comparison) -> str:
    return (comparison.a.base or comparison.a).name


@needs(RELATED_SOURCE)
def check(case: Case) -> Effects:
    comparison = case.with_source
    if not isinstance(merge := comparison.a.conversion, Merge):
        return
    if transformed := transformation(comparison):
        why = f"Its quantizer {transformed} the weights, which hides the adapter's strength"
        yield Known(undecidable=[why])
        return
    if merge.untied and (tied := comparison.weights.tied):
        yield Known(differences_explained=[*tied, *tied.values()])
        yield NOT_MERGED.found(
            f"The adapter changes {brief([*tied, *tied.values()])} in different ways, but the "
            "checkpoint has one matrix for both.",
            _merge_again(case, merge),
            tensors=tied,
            merge_again=not (case.checkpoint.format.exporter or merge.unwritable),
            cannot_be_merged=merge.unwritable,
        )
    measured = measure(case, comparison, merge)
    targets = {name: measured[name] for name in merge.targets if name in measured}
    total = sum((each.found for each in (targets or measured).values()), Projection())
    if not total.delta:
        return
    drowned = STANDARD_ERRORS * total.standard_error > 0.5
    if drowned and all(
        m.noise and (m.exact or comparison.weights.pairs[n].is_calibrated)
        for n, m in targets.items()
    ):
        yield Known(undecidable=["The adapter's change is too small to show through quantization"])
        return
    if case.checkpoint.serving and case.checkpoint.serving.adapters and abs(total.strength) < 0.5:
        why = f"It is the base, to which {case.checkpoint.serving.file} adds an adapter"
        yield Known(undecidable=[why], differences_explained=measured)
        return
    yield Known(strength=total.strength)
    # A calibrated quantizer's distances prove nothing, but the strength still does.
    wrong = {
        name: each
        for name, each in measured.items()
        if not (
            each.is_in or (comparison.weights.pairs[name].is_calibrated and about_once(each.found))
        )
    }
    quantized = any(each.noise for each in targets.values())
    if quantized and not about_once(total):
        wrong |= targets
    yield Known(differences_explained=[*wrong, *(n for n, each in measured.items() if each.is_in)])
    foreign = [
        n
        for n, each in wrong.items()
        if not (each.is_a_multiple or comparison.weights.pairs[n].is_calibrated)
    ]
    changed = _changed_elsewhere(comparison, merge) if wrong else []
    if 2 * len(foreign) > len(measured) or (foreign and changed):
        yield Known(differences_explained=changed)
        yield _other_base(comparison, total, [*wrong, *changed], bool(changed))
    elif wrong:
        yield from _wrong_multiples(case, comparison, merge, wrong, total)
    elif total.strength < 0.9 and total.strength_if_rounded < 0.9:
        dtype = statistics.mode(each.dtype for each in (targets or measured).values())
        step = "merge with --dtype float32, and load it in float32"
        if case.checkpoint.format.exporter and not quantized:
            step = "merge with --dtype float32, and convert that with --outtype f32"
        elif quantized:
            step = "merge with --dtype float32 before you quantize"
        yield SWALLOWED.found(
            f"The adapter changes the weights by only {math.sqrt(total.delta / total.norm):.2%}, "
            f"so saving in {dtype} rounds some of that away: {total.strength:.0%} of it survives.",
            advice(f"{step}; or serve the adapter unmerged"),
            strength=total.strength,
        )


def _changed_elsewhere(comparison: Comparison, merge: Merge) -> list[str]:
    """The tensors that the adapter leaves alone and that differ, if most of those do."""
    gaps = comparison.gaps(comparison.weights.pairs.keys() - {*merge.targets, *merge.saved})
    changed = [name for name, gap in gaps.items() if not gap.explained]
    matrices = [name for name in gaps if len(comparison.weights.pairs[name].b.shape) > 1]
    most = any(2 * len(set(changed).intersection(kind)) > len(kind) for kind in (gaps, matrices))
    return changed if most else []


def _other_base(
    comparison: Comparison, total: Projection, names: list[str], elsewhere: bool
) -> Diagnosis:
    base = _base_name(comparison)
    distance = statistics.median_high(gap.distance for gap in comparison.gaps(names).values())
    if elsewhere:
        cause = (
            "tensors that the adapter leaves alone differ too, so it comes from another base model"
        )
    elif abs(total.strength - 1) < margin_of(total) and total.residual**2 > total.delta:
        cause = "the adapter is in it, but on another base, or on a quantized copy of this one"
    else:
        cause = (
            "it holds another adapter, or this one from another step of training; or its base was "
            "a quantized copy"
        )
    return OTHER_BASE.found(
        f"It is not {base} plus the adapter: {cause}. {count(len(names), 'tensor')} differ, by "
        f"{distance:.2g} in relative L2 in the median: {brief(comparison.labels(names))}.",
        advice("give the base that the adapter was trained on as --source, and merge into that"),
        tensors=comparison.labels(names),
        strength=total.strength,
    )


def _wrong_multiples(
    case: Case, comparison: Comparison, merge: Merge, wrong: dict[str, Measured], total: Projection
) -> Effects:
    base, targets = _base_name(comparison), [name for name in wrong if name in merge.targets]
    adapted = sum((wrong[name].found for name in targets), Projection())
    absent = [
        name
        for name, each in wrong.items()
        if each.is_absent
        if name not in targets or abs(adapted.strength) < margin_of(adapted) or not each.noise
    ]
    if absent:
        yield _not_merged(case, comparison, merge, absent, total)
    rest = [name for name in wrong if name not in absent]
    scaled = [
        n
        for n in rest
        if n in targets and (wrong[n].is_a_multiple or comparison.weights.pairs[n].is_calibrated)
    ]
    if scaled:
        found = sum((wrong[name].found for name in scaled), Projection())
        strength = found.strength
        # Rounding may swallow a part each time.
        twice = any(
            once > 0 and abs(strength / once - 2) < 2 * TOLERANCE
            for once in (1, found.strength_if_rounded)
        )
        where = f"{count(len(scaled), 'matrix', 'matrices')} that it targets"
        where = (
            f"all {where}"
            if len(scaled) == len(merge.targets)
            else f"{where}: {brief(comparison.labels(scaled))}"
        )
        if twice:
            hint = " That is twice what one merge leaves after rounding." if strength < 1.7 else ""
        else:
            hint = _why_this_strength(strength, merge.adapter_settings)
        if abs(strength - 1) < _FULL_STRENGTH and not twice:
            yield _with_a_small_rest(comparison, scaled, found)
        else:
            yield (TWICE if twice else STRENGTH).found(
                f"The adapter was merged into {base} at {strength:.1%} strength, in {where}.{hint}",
                _merge_again(case, merge),
                tensors=comparison.labels(scaled),
                strength=strength,
                merge_again=not (merge.named_base or merge.unwritable),
            )
    if other := comparison.labels([name for name in rest if name not in scaled]):
        yield OTHER_BASE.found(
            f"The checkpoint is not {base} plus this adapter, at any strength: {brief(other)}.",
            advice("check that this is the adapter, and the step, that was merged"),
            tensors=other,
        )


def _with_a_small_rest(comparison: Comparison, names: list[str], found: Projection) -> Diagnosis:
    """llama-export-lora widens what it merges into, and leaves the other tensors quantized."""
    pairs, distance = comparison.weights.pairs, found.residual / math.sqrt(found.norm)
    was_quantized = any(b.rounding and b.is_matrix for _, b in pairs.values()) and not any(
        pairs[name].b.rounding for name in names
    )
    cause = "It was merged into a quantized copy of that base"
    return OTHER_BASE.found(
        f"The adapter is in it at full strength, but it is {distance:.2g} away from "
        f"{_base_name(comparison)} plus the adapter, in relative L2: "
        f"{brief(comparison.labels(names))}. "
        + (f"{cause}." if was_quantized else f"{cause}, or it holds another adapter too."),
        advice("for an exact merge, start from the base that the adapter was trained on"),
        severity="warning" if was_quantized else "error",
        tensors=comparison.labels(names),
        strength=found.strength,
    )


def _why_this_strength(strength: float, settings: Config) -> str:
    """PEFT scales a LoRA by alpha / r, and with use_rslora by alpha / sqrt(r)."""
    rank, alpha, is_rs = (settings.get(field) for field in ("r", "lora_alpha", "use_rslora"))
    if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, (int, float))):
        return ""
    other_alpha = f"lora_alpha {strength * alpha:.3g} in place of {alpha:g}"
    if math.isclose(strength, rank ** (-0.5 if is_rs else 0.5), rel_tol=0.03):
        used, trained = ("without", "with") if is_rs else ("with", "without")
        return (
            f" The likely cause: it was trained {trained} use_rslora and merged {used} it. A merge "
            f"with {other_alpha} would look the same."
        )
    return f" A merge with {other_alpha} gives that; so can another step of training."


def _not_merged(
    case: Case, comparison: Comparison, merge: Merge, absent: list[str], total: Projection
) -> Diagnosis:
    base = _base_name(comparison)
    targets, saved = ([n for n in absent if (n in merge.targets) is kind] for kind in (True, False))
    said = []
    if targets and abs(total.strength) < margin_of(total):
        said.append(
            f"It is {base} plus {abs(total.strength):.2f} times the adapter, in the "
            f"{count(len(targets), 'matrix', 'matrices')} that it targets: the training is not in "
            "them."
        )
        if any(comparison.weights.pairs[name].b.rounding for name in targets):
            said.append(
                "Either the base was exported, or the adapter was merged into weights that were "
                "already quantized, and rounding swallowed it."
            )
    elif targets:
        said.append(
            f"The merge left out {brief(comparison.labels(targets))}: they have the values of "
            f"{base}."
        )
    if saved:
        said.append(
            f"The adapter holds trained copies of {brief(comparison.labels(saved))}, but the "
            f"checkpoint has the values of {base}."
        )
    if merge.named_base:
        said.append(
            f"But the adapter names {merge.named_base} as its base, which has other weights."
        )
        step = advice(
            f"if {base} is the merged model, leave out --adapter or give the base as --source"
        )
        return NOT_MERGED.found(" ".join(said), step, tensors=comparison.labels(absent))
    return NOT_MERGED.found(
        " ".join(said),
        _merge_again(case, merge),
        tensors=comparison.labels(absent),
        strength=total.strength,
        merge_again=not merge.unwritable,
    )


def _merge_again(case: Case, merge: Merge) -> Fix:
    if merge.unwritable:
        return advice("serve the adapter unmerged, or untie those tensors before you merge it")
    exported = case.checkpoint.format.exporter or case.quantization
    then = ", then export that" if exported else ""
    return advice(f"merge the adapter into its base again, with its own adapter_config.json{then}")
