"""compressed-tensors' packed integers, and what its section of the config says."""

from __future__ import annotations

from dataclasses import replace

from ckptdiff.convert.quantized.grid import Unpacked, with_scales
from ckptdiff.convert.quantized.transform import Packed, Stored, is_size
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.tensors import Shape, Tensor, transposed

METHOD = "compressed-tensors"


def schemes(section: Config) -> list[tuple[list[object], Config]]:
    """The targets and the settings of each group that quantizes weights."""
    groups = section.get("config_groups")
    return [
        (group["targets"], group["weights"])
        for group in (groups.values() if isinstance(groups, dict) else ())
        if isinstance(group, dict)
        and isinstance(group.get("weights"), dict)
        and isinstance(group.get("targets"), list)
    ]


def stated_cells(section: Config) -> list[Shape]:
    cells = [section.get("weight_block_size")]
    for _, weights in schemes(section):
        cells += [weights.get("block_structure"), [1, weights.get("group_size")]]
    return [tuple(c) for c in cells if isinstance(c, list) and len(c) == 2 and all(map(is_size, c))]


def find(name: str, stored: Stored) -> Packed | None:
    module, _, leaf = name.rpartition(".")
    if leaf != "weight_packed":
        return None
    words = stored.tensors[name]
    shape = stored.recorded_shape(f"{module}.weight_shape", words)
    scale = f"{module}.weight_scale"
    scales, zeros, order = (
        stored.tensors.get(f"{module}.weight_{piece}") for piece in ("scale", "zero_point", "g_idx")
    )
    layer = Packed(f"{module}.weight", METHOD, shape, has_scale=scales is not None, scale=scale)
    if not (shape and len(shape) == 2 and scales and words.dtype.name == "int32"):
        return layer
    stated = [weights.get("num_bits") for _, weights in schemes(stored.section)]
    widths = [bits for bits in (*stated, 4, 8, 2, 3, 5, 6, 7) if type(bits) is int]
    fitting = [bits for bits in widths if _holds(words, shape, bits)]
    if not fitting:
        return layer
    layer = replace(layer, bits=fitting[0])
    if zeros and zeros.dtype.name == "int32" and len(zeros.shape) == 2:  # packed down the columns
        if not _holds(transposed(zeros), (zeros.shape[1], shape[0]), fitting[0]):
            return replace(layer, problem="zero points of another shape than the scales'")
        zeros = transposed(Unpacked(transposed(zeros), fitting[0], shape[0]))
    numbers = Unpacked(words, fitting[0], shape[1])
    cells = stated_cells(stored.section)
    return with_scales(layer, numbers, scales, zeros, order, cells, calibrated=True)


def _holds(words: Tensor, shape: Shape, bits: int) -> bool:
    return 0 < bits <= 8 and words.shape == (shape[0], -(-shape[1] * bits // 32))
