"""Which pieces a quantized layer must have, and which layers are quantized, by the config."""

from __future__ import annotations

from ckptdiff.backends import Unavailable
from ckptdiff.convert.quantized import Packed
from ckptdiff.convert.quantized.compressed_tensors import METHOD, schemes
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.grouping import grouped
from ckptdiff.core.names import brief, count, parent
from ckptdiff.diagnosis import Case, Effects, advice
from ckptdiff.diagnosis.needs import EVERY_NAME, TRANSFORMERS, needs
from ckptdiff.diagnosis.shared_rules import QUANTIZATION, export_again

_MATCH_SECONDS = 1.0
_SAMPLED_SCALES = 256
_LEAST_SCALE = 1e-20


@needs(TRANSFORMERS, EVERY_NAME, superseded_by=QUANTIZATION)
def check(case: Case) -> Effects:
    section, packed = case.quantization, case.view.unpacked.packed
    if not (section and packed):
        return
    faulty = (name for name, layer in packed.items() if layer.problem)
    for problem, names in grouped(faulty, lambda name: packed[name].problem).items():
        message = f"{brief(names)} has {problem}, so it cannot be loaded."
        yield QUANTIZATION.found(message, export_again(case), tensors=names)
    method = section.get("quant_method")
    in_blocks = method == "fp8" and section.get("weight_block_size")
    ending = "_scale" if method == METHOD else "_scale_inv" if in_blocks else ""
    scales = [layer.scale for layer in packed.values() if layer.method in (METHOD, "fp8")]
    if misnamed := [name for name in scales if name and not name.endswith(ending)]:
        yield QUANTIZATION.found(
            f"{method} looks for scales whose names end in {ending}, but they are stored as "
            f"{brief(misnamed, 2)}. It would leave them out.",
            export_again(case),
            tensors=misnamed,
        )
    yield from _activation_scales(case)
    if method == METHOD:
        yield from _zero_points(case, section, list(packed.values()))
        yield from _ignore_list(case, section, packed)


def _activation_scales(case: Case) -> Effects:
    tensors = case.draft.tensors
    names = [n for n in tensors if n.endswith(".input_scale") and case.values.readable(n)]
    sample = names[:: len(names) // _SAMPLED_SCALES + 1]
    if unset := [n for n in sample if not (tensors[n].values(0, 256) > _LEAST_SCALE).all()]:
        yield QUANTIZATION.found(
            "The scales for its activations were never calibrated: they are zero, negative or "
            f"tiny in {brief(unset)}. Those layers then lose their inputs.",
            advice("quantize it again with calibration data, or with a dynamic scheme"),
            tensors=unset,
            # An expert that no calibration text reached is seldom chosen afterwards either.
            severity="warning" if _are_a_few_experts(unset, sample) else "error",
        )


def _are_a_few_experts(names: list[str], among: list[str]) -> bool:
    return 2 * len(names) < len(among) and all(".experts." in name for name in names)


def _zero_points(case: Case, section: Config, layers: list[Packed]) -> Effects:
    stated = {weights.get("symmetric") is not False for _, weights in schemes(section)}
    tensors, names = case.draft.tensors, [f"{layer.name}_zero_point" for layer in layers]
    if stated == {False} and (lost := [name for name in names if name not in tensors]):
        yield QUANTIZATION.found(
            f"The config says that the weights are not symmetric, but {count(len(lost), 'layer')} "
            f"have no zero points: {brief(map(parent, lost))}. The model raises when it is used.",
            advice("restore quantization_config from the config that was saved with these weights"),
            tensors=lost,
        )
    stored = [name for name in names if name in tensors and case.values.readable(name)]
    # Packed, a zero point of 0 is stored with an offset.
    if stated == {True} and (
        used := [n for n in stored if len(set(tensors[n].values(0, 256))) > 1]
    ):
        yield QUANTIZATION.found(
            f"The config says that the weights are symmetric, so their zero points are dropped: "
            f"{brief(used)}.",
            advice("restore quantization_config from the config that was saved with these weights"),
            tensors=used,
        )


def _ignore_list(case: Case, section: Config, packed: dict[str, Packed]) -> Effects:
    ignore = section.get("ignore") or []
    if section.get("quantization_status") != "compressed" or not isinstance(ignore, list):
        return
    view, targets = case.view, [target for targets, _ in schemes(section) for target in targets]
    # A class other than Linear could be any module's, or its parent's.
    if any(isinstance(each, str) and each.isidentifier() and each[0].isupper() for each in ignore):
        return
    plain, ignored = [], []
    for place in case.blueprint.linear:
        if len(stored := view.stored_as(place)) != 1 or stored[0] in view.converted:
            continue
        # The loader matches the list against the model's own names, and not the stored ones.
        skipped = _names(ignore, parent(place))
        targeted = "Linear" in targets or _names(targets, parent(place))
        if stored[0] in packed and skipped:
            ignored += stored
        elif stored[0] not in packed and targeted and not skipped:
            plain += stored
    remedy = advice("restore the ignore list from the config that was saved with these weights")
    if plain:
        yield QUANTIZATION.found(
            f"{brief(plain)} is not quantized, but the config's ignore list does not name it. "
            "The loader expects packed weights there, and leaves the stored ones out.",
            remedy,
            tensors=plain,
        )
    if ignored:
        yield QUANTIZATION.found(
            f"{brief(ignored)} is quantized, but the config's ignore list names it. The loader "
            "expects plain weights there, and drops the scales.",
            remedy,
            tensors=ignored,
        )


def _names(entries: list[object], module: str) -> bool:
    """As compressed-tensors matches them: whole, or after `re:` as a pattern."""
    patterns = [e[3:] for e in entries if isinstance(e, str) and e.startswith("re:")]
    import regex  # slow to import, and seldom needed

    try:
        if any("{" in pattern for pattern in patterns):  # compiling unrolls it, without a limit
            raise Unavailable("a pattern in quantization_config has a counted repeat")
        return module in entries or any(
            regex.match(p, module, timeout=_MATCH_SECONDS) for p in patterns
        )
    except (regex.error, TimeoutError, RecursionError) as error:
        raise Unavailable(f"a pattern in quantization_config cannot be used: {error}") from error
