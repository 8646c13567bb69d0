from __future__ import annotations

from dataclasses import replace

from ckptdiff.convert.quantized import Packed
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import without
from ckptdiff.core.names import brief, count, listing, parent, pattern
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Known, Skipped, advice, lossless, undecided
from ckptdiff.diagnosis.config_fix import config_fix
from ckptdiff.diagnosis.needs import A_CONFIG, needs
from ckptdiff.diagnosis.shared_rules import QUANTIZATION

_ALWAYS_PACKED = ("bitsandbytes", "gptq", "awq", "fp8")
_SAMPLED_VALUES = 1 << 16
_SAMPLED_KINDS = 32
_LARGEST_WEIGHT = 32
_LARGEST_CODES = (127, 448)  # of int8 and FP8
_UNDERSTOOD = (*_ALWAYS_PACKED, "compressed-tensors", "mxfp4", "fbgemm_fp8", "torchao")


@needs(A_CONFIG)
def check(case: Case) -> Effects:
    section, view = case.quantization, case.view
    packed = view.unpacked.packed
    method = section.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in section else None)
    if section and not (method or section.get("load_in_4bit")):
        yield QUANTIZATION.found(
            "quantization_config has no quant_method, so from_pretrained refuses the config. "
            "Another tool, such as MLX, may have written it.",
            advice("load it with that tool, or give the method with --set"),
        )
    if section or packed:
        yield from _excuse_what_packing_hides(case, method)
    if not packed:
        narrow = any(tensor.dtype.bits <= 8 for tensor in case.draft.tensors.values())
        if method in _ALWAYS_PACKED and not (narrow or case.incomplete or case.missing):
            yield _unpacked(case, method)
        return
    methods = sorted({layer.method for layer in packed.values()} - {""})
    if unscaled := [name for name, layer in packed.items() if not layer.has_scale]:
        if method in _UNDERSTOOD and not case.incomplete:
            modules = set(map(parent, unscaled))
            strays = [n for n in view.not_loaded if parent(n) in modules and "scale" in n]
            yield QUANTIZATION.found(
                f"{count(len(unscaled), 'quantized layer')} lost the scales that give the values "
                f"their size: {brief(unscaled)}."
                + (
                    f" They seem to be stored under other names: {brief(strays, 2)}."
                    if strays
                    else ""
                ),
                advice("export the model again, with its scale tensors"),
                tensors=unscaled,
                settles=case.model_names(strays),
            )
    elif not section or (method in _ALWAYS_PACKED and methods not in ([], [method])):
        says = f"says {method}" if section else "has no quantization section"
        yield QUANTIZATION.found(
            f"{count(len(packed), 'layer')} packed for {' and '.join(methods) or 'a quantizer'}, "
            f"but {case.config_name} {says}. Their scales would be dropped or misread.",
            advice("restore quantization_config from the config that was saved with these weights"),
            tensors=packed,
        )
    elif len(sizes := _group_sizes(section, list(packed.values()))) > 1:
        yield QUANTIZATION.found(
            f"The packed shapes do not allow group_size {section['group_size']}, but fit "
            f"{listing(list(map(str, sizes)))}.",
            undecided(
                {
                    f"it was {size}": f"repair with --set quantization_config.group_size={size}"
                    for size in sizes
                }
            ),
            blocks_repair=True,
        )
    elif edits := _setting_edits(section, list(packed.values())):
        fix, fixed = config_fix(
            case,
            {f"quantization_config.{k}": v for k, v in edits.items()},
            "the packed shapes allow no other value",
            casts_doubt=True,
        )
        found = ", ".join(f"{key} {value} (not {section.get(key)})" for key, value in edits.items())
        yield QUANTIZATION.found(f"The packed shapes imply {found}.", fix, fixed=fixed, edits=edits)


def _unpacked(case: Case, method: str) -> Diagnosis:
    """Dequantizing applies the scales and drops them. A plain cast does neither, or only drops."""
    tensors, view = case.draft.tensors, case.view
    layers = set(case.blueprint.matrices) - set(case.blueprint.embeddings)
    matrices = [name for name in tensors if view.load.model_name(name) in layers]
    modules = {parent(name) for name in matrices}
    scales = [name for name in view.not_loaded if parent(name) in modules and "bias" not in name]
    kinds = {pattern(name): name for name in matrices if case.values.readable(name)}
    sample = list(kinds.values())[:_SAMPLED_KINDS]
    peaks = [abs(tensors[name].values(0, _SAMPLED_VALUES)).max(initial=0) for name in sample]
    message = f"The config says that the model is quantized with {method}, but no tensor is packed."
    # Often only some layers were quantized, such as the experts.
    unscaled = any(peak in _LARGEST_CODES for peak in peaks)
    if scales or unscaled or 2 * sum(peak > _LARGEST_WEIGHT for peak in peaks) > len(peaks):
        sign = (
            f"its scales are still stored ({brief(scales, 1)})"
            if scales
            else f"its weights reach {max(peaks):.3g}"
        )
        return QUANTIZATION.found(
            f"{message} It was cast without being dequantized: {sign}.",
            advice("load the quantized model again, and dequantize it before you cast or save it"),
            tensors=scales,
            settles=case.model_names(scales),
        )
    return QUANTIZATION.found(
        f"{message} It was dequantized or merged, and the section stayed behind.",
        lossless(
            "remove quantization_config from the config",
            "no scale is stored" + (", and the weights are of ordinary size" if peaks else ""),
        ),
        fixed=replace(
            case.draft, config=without(case.draft.config or {}, ("quantization_config",))
        ),
    )


def _excuse_what_packing_hides(case: Case, method: object) -> Effects:
    view = case.view
    load, unpacked = view.load, view.unpacked
    modules = set(map(parent, unpacked.packed))
    # Old GPTQ exports store a bias of zeros for layers that have none.
    yield Known(
        settled=[n for n in load.unexpected if n.endswith(".bias") and parent(n) in modules]
    )
    hidden = [view.qualified(name) for name, layer in unpacked.packed.items() if not layer.shape]
    fits = unpacked.packed and not hidden and not case.view.misfits and not load.mismatched
    if method is not None and method not in _UNDERSTOOD and not fits:
        hidden = [*load.missing, *load.unconvertible, *load.unexpected, *load.mismatched]
        hidden += [name for name, t in case.draft.tensors.items() if t.dtype.kind != "float"]
    elif hidden:  # their pieces may be renamed or stacked on loading
        hidden += [
            name
            for name in load.missing
            if len(case.blueprint.shapes[name]) > 1 and ".experts." in name
        ]
    if hidden:
        yield Known(settled=hidden)
        yield Skipped(
            "shapes of quantized layers", f"ckptdiff does not know how {method} packs them"
        )


def _setting_edits(section: Config, layers: list[Packed]) -> Config:
    edits: Config = {}
    bits = {layer.bits for layer in layers}
    if len(bits) != 1 or section.get("dynamic"):
        return edits  # mixed precision is configured layer by layer
    (width,) = bits
    if layers[0].method == "bitsandbytes" and section.get(f"load_in_{width}bit") is False:
        for key in ("load_in_4bit", "_load_in_4bit", "load_in_8bit", "_load_in_8bit"):
            if key in section:
                edits[key] = str(width) in key
    if _grouped(layers) and section.get("bits", width) != width:
        edits["bits"] = width
    if sizes := _group_sizes(section, layers):
        edits["group_size"] = sizes[0]
    return edits


def _grouped(layers: list[Packed]) -> list[tuple[int, int]]:
    """Each layer's inputs and groups. The shapes of a packing that is not known imply nothing."""
    return [
        (each.shape[1], each.groups)
        for each in layers
        if each.values and each.shape and each.groups
    ]


def _group_sizes(section: Config, layers: list[Packed]) -> list[int]:
    """Those that the shapes allow, unless the config's is one. The last group may be short."""
    size, grouped = section.get("group_size"), _grouped(layers)
    if section.get("dynamic") or type(size) is not int or _groups_fit(size, grouped):
        return []
    if all(groups == 1 for _, groups in grouped):
        return [-1]
    sizes = {inputs // groups for inputs, groups in grouped} | {2**n for n in range(3, 13)}
    return sorted(size for size in sizes if _groups_fit(size, grouped))


def _groups_fit(size: int, layers: list[tuple[int, int]]) -> bool:
    return all(groups == (-(-inputs // size) if size > 0 else 1) for inputs, groups in layers)
