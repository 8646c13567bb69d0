"""The pickle inside a torch file: tensors become recipes, everything else inert records."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from ckptdiff.containers.inert import Globals, InertUnpickler
from ckptdiff.containers.records import Record, origin_of
from ckptdiff.dtypes import BY_NAME, BY_TORCH_STORAGE, UINT8, DType
from ckptdiff.errors import Unsupported
from ckptdiff.storage import Source
from ckptdiff.tensors import InMemory, Stored, Tensor, Window, view

_MOST_PIECES = 64


@dataclass(frozen=True)
class Storage:
    dtype: DType
    source: Source


class Wrapped(Window):
    """A DTensor. As a tensor it is what this file holds of it: one rank's block."""

    __slots__ = ("attributes", "full_shape")

    def __init__(self, full_shape: tuple[int, ...], attributes: dict[str, Any]) -> None:
        local = attributes["_local_tensor"]
        if not isinstance(local, Tensor) or isinstance(local, Wrapped):
            raise TypeError("a DTensor holds no plain tensor")
        super().__init__(local, local.shape, 0)
        self.full_shape = full_shape
        self.attributes = attributes

    def __reduce__(self) -> Any:
        return Window, (self.base, self.shape, 0)  # a cluster needs the values, not the records


class TorchPickle:
    """Reads one pickle. `find_storage(key, nbytes)` says where a storage's bytes are."""

    def __init__(self, find_storage: Callable[[str, int], Source], seen: Globals) -> None:
        self._seen = seen
        self._find_storage = find_storage
        self.rewritable = True

    def load(self, stream: IO[bytes]) -> Any:
        builders: dict[str, Callable[..., Any]] = {
            "torch.Size": sizes,
            "torch._tensor._rebuild_from_type": self._from_type,
            "torch._tensor._rebuild_from_type_v2": self._from_type,
            "torch._utils._rebuild_tensor": _tensor,
            "torch._utils._rebuild_tensor_v2": _tensor,
            "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
            "torch._utils._rebuild_parameter": _first,
            "torch._utils._rebuild_parameter_with_state": _first,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
            "torch._utils._rebuild_qtensor": self._quantized,
            "torch._utils._rebuild_sparse_tensor": self._sparse,
        }
        self._unpickler = InertUnpickler(stream, self._seen, builders, self._storage)
        return self._unpickler.load()

    def _storage(self, reference: Any) -> Any:
        if reference[0] == "module":  # legacy files embed a class's source text beside it
            return reference[1]
        _, kind, key, _device, numel = reference[:5]
        dtype = BY_TORCH_STORAGE.get(origin_of(kind).rpartition(".")[2], UINT8)
        (numel,) = sizes([numel])
        return Storage(dtype, self._find_storage(storage_key(key), numel * dtype.itemsize))

    def _from_type(self, rebuild: Any, kind: Any, args: Any, state: Any) -> Any:
        inner = self._unpickler.call(rebuild, args)
        if isinstance(inner, Record) and inner.origin.endswith("_rebuild_wrapper_subclass"):
            self.rewritable = False
            inner.state = state
            if len(inner.attributes) > _MOST_PIECES:
                raise ValueError("a tensor subclass has too many attributes")
            if "_local_tensor" in inner.attributes:
                return Wrapped(sizes(inner.args[2]), inner.attributes)
            return {k: v for k, v in inner.attributes.items() if isinstance(v, (Tensor, dict))}
        if origin_of(kind).endswith("ShardedTensor"):
            raise Unsupported("ckptdiff does not read FSDP1's ShardedTensors in per-rank files")
        return inner

    def _quantized(self, storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
        self.rewritable = False
        _scheme, scale, zero_point = rest[0][:3]
        if storage.dtype.name in ("quint4x2", "quint2x4"):  # several values in each byte
            offset, shape, strides = 0, (storage.source.size,), (1,)
        return {
            "values": _tensor(storage, offset, shape, strides),
            "scale": _as_tensor(scale),
            "zero_point": _as_tensor(zero_point),
        }

    def _sparse(self, _layout: Any, pieces: Any) -> Any:
        self.rewritable = False
        return {
            f"sparse_{i}": p for i, p in enumerate(pieces[:_MOST_PIECES]) if isinstance(p, Tensor)
        }


def storage_key(key: Any) -> str:
    if not isinstance(key, (str, int)):
        raise TypeError("a storage has an invalid key")
    return str(key)


def _first(value: Any, *_: Any) -> Any:
    return value


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else InMemory(np.array(float(value)))


def sizes(values: Any) -> tuple[int, ...]:
    if len(values) > 64 or not all(type(n) is int and 0 <= n < 2**63 for n in values):
        raise ValueError("a tensor has an invalid shape, stride or offset")
    return tuple(values)


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *_: Any) -> Tensor:
    if not isinstance(storage, Storage):
        raise TypeError("a tensor has no storage")
    (offset,), shape, strides = sizes([offset]), sizes(shape), sizes(strides)
    if math.prod(filter(None, shape)) >= 2**63:
        raise ValueError("a tensor has an impossible shape")
    capacity = storage.source.size // storage.dtype.itemsize
    last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if 0 not in shape and last >= capacity:
        raise ValueError(f"a tensor of shape {list(shape)} reaches beyond its storage")
    return view(Stored(storage.dtype, (capacity,), storage.source, 0), shape, offset, strides)


def _tensor_with_dtype(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Tensor:
    name = origin_of(rest[2]).removeprefix("torch.")
    if name == "float4_e2m1fn_x2":
        # torch counts bytes along the last axis where safetensors counts values.
        pairs = _tensor(Storage(UINT8, storage.source), offset, shape, strides)
        values = view(pairs, (*pairs.shape[:-1], 2 * (pairs.shape or (1,))[-1]))
        values.dtype = BY_NAME["float4_e2m1fn"]
        return values
    if name not in BY_NAME:
        raise ValueError(f"a tensor has the unknown dtype {name}")
    return _tensor(Storage(BY_NAME[name], storage.source), offset, shape, strides)
