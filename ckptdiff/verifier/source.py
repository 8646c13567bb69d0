"""--source and --adapter: opening them, and the sentence that sums up what was found."""

from __future__ import annotations

from collections import Counter

from ckptdiff.adapters.whole import merged
from ckptdiff.backends import Unavailable
from ckptdiff.checks import source_rules
from ckptdiff.checks.files.foreign_format import why_not_translated
from ckptdiff.comparison import Comparison
from ckptdiff.comparison.settings import damage_to, differences_in, of_generation
from ckptdiff.convert.lora import Merge
from ckptdiff.convert.trainers import translate
from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.findings import Finding, errors_in, failures_in
from ckptdiff.core.names import listing
from ckptdiff.core.results import BehaviourBesideSource, SourceCheck
from ckptdiff.diagnosis import Case, Options
from ckptdiff.loaders.side_files import GENERATION_CONFIG
from ckptdiff.model import Model
from ckptdiff.verifier.examination import open_case


def open_original(
    source: Checkpoint, base: Model | None, options: Options, copy: Checkpoint | None = None
) -> Model:
    """`source` is a whole model, or an adapter for `base`, by default for the one that it names."""
    if source.only_members:
        if options.part not in source.members:
            raise CkptdiffError(
                f"{source.location} holds several models; compare checks them all, or choose "
                f"with --part among {listing(list(source.members), 8)}"
            )
        source = source.members[options.part]()
    translate(source, copy.config if copy else None, is_trusted=False)
    case = open_case(source, base, Options(environment=options.environment))
    part = case.draft.source
    if part.damage or part.unknown or not part.tensors:
        why = part.damage[0].message if part.damage else part.unknown or "it holds no tensors"
        raise CkptdiffError(f"{source.location} cannot serve as the source: {why}")
    if foreign := case.foreign_format:
        raise CkptdiffError(
            f"{source.location} cannot serve as the source: it is in the layout of "
            f"{foreign.writer}, and {why_not_translated(source)}"
        )
    for damage in damage_to(case.model):
        raise CkptdiffError(f"{source.location} cannot serve as the source: {damage.reason}")
    if source.not_a_model:
        raise CkptdiffError(f"{source.location} is {source.not_a_model}")
    part.fetch()
    try:
        return merged(case.adapter) if case.is_adapter else case.stored
    except Unavailable as reason:
        raise CkptdiffError(f"{source.location} cannot be merged: {reason}") from reason


def summed_up(case: Case, findings: list[Finding]) -> SourceCheck | None:
    if (source := case.options.source) is None:
        return None
    faithful, summary = _verdict(case, source.name, findings)
    strength = case.known.strength
    if source.name == case.checkpoint.location:
        summary += "; but that is the checkpoint itself"
    if strength is not None and faithful is not False:
        summary += f"; the adapter was merged at {strength:.0%} strength"
    adapter = source.conversion.adapter if isinstance(source.conversion, Merge) else None
    return SourceCheck((source.base or source).name, adapter, faithful, summary, strength)


def _verdict(case: Case, name: str, findings: list[Finding]) -> tuple[bool | None, str]:
    """Faithful is what remains when everything was compared, and nothing speaks against it."""
    known = case.known
    run = known.behaviour if isinstance(known.behaviour, BehaviourBesideSource) else None
    if known.unlike_source:
        return False, f"not faithful to {name}"
    if not known.compared_with_source:
        return None, f"not compared with {name}"
    if (known.undecidable or (known.undecided and run is None)) and not known.faithful_in:
        return None, f"the weights cannot show whether it is faithful to {name}"
    doubts = []
    left_out = {*known.not_compared, *(each.check for each in failures_in(case.skipped))}
    if known.faithful_in:  # tensors that have no partner were run all the same
        left_out -= {each.check for each in case.with_source.left_out}
    if left_out:
        doubts.append(f"{listing(sorted(left_out))} could not be compared")
    if run and not run.same:
        doubts.append("its outputs cannot be compared")
    if errors_in(findings):
        doubts.append("it has an error of its own")
    # The comparison saw the generation config as a fix would leave it.
    is_fixed = GENERATION_CONFIG in case.draft.side_files
    hidden = is_fixed and differences_in(of_generation(case.with_source.a, case.stored))
    if hidden or any(f.severity == "warning" and f.rule in source_rules() for f in findings):
        doubts.append("it differs as the warnings say")
    if doubts:
        return None, f"not shown to be faithful to {name}: {'; '.join(doubts)}"
    how = "going by its behaviour" if known.undecided else _error_explained(case.with_source)
    how = f"going by its outputs in {known.faithful_in}" if known.faithful_in else how
    return True, f"faithful to {name}, {how}"


def _error_explained(comparison: Comparison) -> str:
    sizes: Counter[str] = Counter()
    for name, gap in comparison.gaps(comparison.weights.pairs).items():
        if gap.distance > 1e-6:
            a, b = comparison.weights.pairs[name]
            sizes[(a if a.rounding and not b.rounding else b).stored_as] += b.numel
    formats = [name for name, _ in sizes.most_common()]
    if not formats:
        return "with the same values"
    return f"with the error that {listing(formats, 6)} explain{'' if formats[1:] else 's'}"
