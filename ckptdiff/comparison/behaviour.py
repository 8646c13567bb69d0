"""Runs both models, and decides whether rounding explains how far their outputs are apart."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ckptdiff.backends import Unavailable
from ckptdiff.backends.answers import headers_of
from ckptdiff.backends.outputs import FLOAT32_NOISE, LayerError, SideBySide
from ckptdiff.comparison import causes as wording
from ckptdiff.comparison.causes import Cause, Names, layer_causes, other_causes
from ckptdiff.comparison.comparison import Comparison
from ckptdiff.comparison.gaps import FLOAT32_SUMS, Pair, gaps_of
from ckptdiff.comparison.pairing import pair
from ckptdiff.comparison.patterns import usual_error
from ckptdiff.core.dtypes import HALF_PRECISION, narrowest_dtype
from ckptdiff.core.findings import Skipped
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.names import unwrapped
from ckptdiff.core.results import Behaviour, Divergence, ModuleError
from ckptdiff.loaders.adapters import in_base
from ckptdiff.model import Model
from ckptdiff.model.runner import Runner

_LAYER_STEPS = 4  # of rounding. The worst layer of a healthy model shows about 2
OUTPUT_STEPS = 25  # as the layers' errors pile up
_RARE_TOKENS = 1e-3  # in probability
_MOST_CAUSES = 20


@dataclass(frozen=True)
class Ran:
    behaviour: Behaviour
    notices: list[str]
    skipped: list[Skipped]


def run_both(
    comparison: Comparison, runner: Runner, names: Names = ("A", "B"), only_rounded: bool = False
) -> Ran:
    """`only_rounded` says that B's weights are known to be A's, rounded. Raises Unavailable."""
    for model in comparison.stored:
        model.fetch()
    a, b = _ready(comparison.a, comparison.b), _ready(comparison.b, comparison.a)
    renamed = a.tensors.keys() != comparison.a.tensors.keys() or not comparison.b.config
    of_adapters = {*_adapted(a), *_adapted(b)}
    # What an adapter replaces, and the other side has as the base does.
    alone = of_adapters & comparison.weights.pairs.keys() if not (a.applied and b.applied) else ()
    as_in_base = {name for name, gap in comparison.gaps(alone).items() if gap.explained}
    if a.applied or b.applied or renamed:
        comparison = Comparison(_with_adapter(a), _with_adapter(b), comparison.workers)
    rounding = _Rounding(comparison, only_rounded, of_adapters)
    measured = runner.run_both(a, b, rounding.plan() if rounding.needs_noise else {})
    limits = [FLOAT32_NOISE + _LAYER_STEPS * rounding.of_layer(each) for each in measured.layers]
    suspects = [
        each for each, most in zip(measured.layers, limits, strict=True) if each.error > most
    ]
    causes = layer_causes(
        comparison,
        measured,
        suspects,
        lambda n: n in as_in_base or rounding.is_rounded(n),
        of_adapters,
    )
    seen = measured.distance
    same = bool(seen and seen.error <= 10 * FLOAT32_NOISE)
    if seen and not same and math.isfinite(seen.error) and all(map(rounding.excuses, causes)):
        step = max(map(rounding.of_layer, measured.layers), default=0)
        same = not (causes or rounding.needs_noise) and seen.error <= OUTPUT_STEPS * step
        if not (same or rounding.needs_noise) and (plan := rounding.plan(measured.layers)):
            measured = runner.run_both(a, b, plan)
        if measured.noise:
            same = seen.is_within(measured.noise_margin, measured.noise)
    else:
        measured.noise = None
    skipped = list(measured.sample.untried)
    widths = [shape[-1] for shape in measured.shapes]
    if same and widths[0] != widths[1]:
        share = measured.share_of_new_tokens
        same = share is not None and share < _RARE_TOKENS
        sizes = f"the vocabularies have {widths[0]:,} and {widths[1]:,}"
        skipped += [Skipped("the tokens that only one has", sizes)] if same else []
    beside_the_weights = other_causes(comparison, measured)
    found = wording.in_words([*([] if same else causes), *beside_the_weights], measured, names)
    if measured.noise and not same:
        found.insert(0, wording.beyond_rounding(measured, names))
    same = same and not beside_the_weights
    if not (same or found):
        found = [wording.unexplained(measured)]
    return Ran(summed_up(measured, limits, same, found), runner.notices(measured.sample), skipped)


def summed_up(
    measured: SideBySide, limits: list[float], same: bool, causes: list[Divergence]
) -> Behaviour:
    faults = [cause for cause in causes if cause.fault]
    seen, noise = measured.distance, measured.noise
    layers = zip(measured.layers, limits, strict=True)
    return Behaviour(
        same=same,
        sample=measured.sample.described,
        kl=seen.kl if seen else None,
        top1=measured.top1,
        loss_a=measured.loss_a,
        loss_b=measured.loss_b,
        output_error=seen.error
        if seen and (math.isfinite(seen.error) or not measured.parting)
        else None,
        first_divergence=next(iter(faults or causes), None),
        causes=[*faults[:_MOST_CAUSES], *(cause for cause in causes if not cause.fault)],
        modules=[ModuleError(layer.module, layer.error, limit) for layer, limit in layers],
        tokens=measured.tokens,
        rounding_kl=noise.kl if noise else None,
        rounding_error=noise.error if noise else None,
    )


def _ready(model: Model, other: Model) -> Model:
    """Without a wrapper's prefix, and with the other's config and tokenizer if it has none."""
    tensors = model.tensors
    if not model.config:
        if not other.config:
            hint = "; give two modules their inputs=" if model.live else ""
            raise Unavailable(f"{model.name} has no config{hint}")
        model = replace(model, config=other.config)
        # In the loader's own spelling it needs no help, and a converted tensor has no one name.
        load = model.backend.load(headers_of(tensors))
        if load.missing or load.unexpected:
            pairs = pair(tensors, other.tensors).pairs
            tensors = {pairs[n][0] if n in pairs else n: tensor for n, tensor in tensors.items()}
    plain = {unwrapped(name): tensor for name, tensor in tensors.items()}
    given = plain if len(plain) == len(tensors) else tensors
    return replace(model, given=given, lenders=(*model.lenders, other.folder))


def _adapted(model: Model) -> dict[str, str]:
    return {in_base(name): name for name in model.applied.tensors} if model.applied else {}


def _with_adapter(model: Model) -> Model:
    """The adapter's own tensors among its base's, so that they are paired too."""
    own = model.applied.tensors if model.applied else {}
    return replace(model, given=model.tensors | {n: own[s] for n, s in _adapted(model).items()})


class _Rounding:
    """How far rounding alone may have moved each of B's tensors from A's, in relative L2."""

    def __init__(self, comparison: Comparison, only_rounded: bool, of_adapters: set[str]) -> None:
        self._comparison, self._pairs = comparison, comparison.weights.pairs
        self._quantized = {
            n for n, p in self._pairs.items() if p.is_quantized and not p.is_one_format
        }
        self._calibrated = any(self._pairs[name].is_calibrated for name in self._quantized)
        plain = {n: p.first_rows for n, p in self._pairs.items() if not p.is_quantized}
        self._sampled = gaps_of(plain, comparison.workers)
        if self._quantized and not (only_rounded or of_adapters):
            # Outliers can coarsen a quantized tensor far beyond its format's usual error.
            gaps = comparison.gaps(self._pairs)
            only_rounded = len(gaps) == len(self._pairs) and all(g.explained for g in gaps.values())
        self._only_rounded = only_rounded

    @cached_property
    def needs_noise(self) -> bool:
        """A mere cast of one architecture is decided without further runs."""
        kinds = {each.config.get("model_type") for each in (self._comparison.a, self._comparison.b)}
        merged = self._only_rounded and any(map(self._differs, self._sampled))
        return bool(self._quantized) or len(kinds) > 1 or merged

    def is_rounded(self, name: str) -> bool:
        if name in self._quantized:
            gap = gaps_of({name: self._pairs[name].first_rows}, self._comparison.workers).get(name)
            return gap is not None and gap.distance <= usual_error(*self._pairs[name])
        return name in self._sampled and not self._differs(name) and self._step(name) > 0

    def of_layer(self, layer: LayerError) -> float:
        steps = (self._step(in_base(name), layer.adapted) for name in layer.tensors)
        return max(steps, default=0.0) if layer.error else 0.0

    def plan(self, layers: list[LayerError] | None = None) -> dict[str, float]:
        """For each tensor of A that B may hold rounded, the largest error to try."""
        adapted = {name for layer in layers or () if layer.adapted for name in layer.tensors}
        plan = {name: self._step(name, name in adapted) for name in self._pairs}
        plan |= {name: usual_error(*self._pairs[name]) for name in self._quantized}
        if self._only_rounded:
            plan = {n: math.inf for n, most in plan.items() if most or self._differs(n)}
        return {name: most for name, most in plan.items() if most}

    def excuses(self, cause: Cause) -> bool:
        """Any other cause rules rounding out, even where the outputs are close."""
        if cause.kind in ("changed", "merged-otherwise"):
            return self._only_rounded or self._calibrated or cause.name in self._quantized
        # Smoothing and rotations move scale out of the norms.
        return self._calibrated and cause.kind in ("scaled", "offset")

    def _differs(self, name: str) -> bool:
        gap = self._sampled.get(name)
        return gap is not None and not (gap.explained or gap.distance <= FLOAT32_SUMS)

    def _step(self, name: str, adapted: bool = False) -> float:
        if name in self._quantized:
            return usual_error(*self._pairs[name]) / 2  # a layer may show several steps
        gap = self._sampled.get(name)
        # A merge is rounded to the dtype that it is saved in.
        if gap and gap.distance > FLOAT32_SUMS and (gap.explained or adapted):
            return _half_a_step(self._pairs[name], self._merged_side if adapted else None)
        return 0.0

    @property
    def _merged_side(self) -> int:
        return int(self._comparison.a.applied is not None)


def _half_a_step(tensors: Pair, only_side: int | None) -> float:
    sides = tensors if only_side is None else [tensors[only_side]]
    dtypes = (narrowest_dtype(each.values(0, 1024)) for each in sides)
    return max((dtype.half_step for dtype in dtypes if dtype in HALF_PRECISION), default=0.0)
