"""The pickle inside a torch file: tensors become recipes, everything else inert records."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

import numpy as np

from ckptdiff.containers.inert import Globals, InertUnpickler
from ckptdiff.containers.recipes import Signed, Unread
from ckptdiff.containers.records import Record, origin_of
from ckptdiff.core.dtypes import BY_NAME, BY_TORCH_STORAGE, UINT8, DType
from ckptdiff.core.errors import Unsupported
from ckptdiff.core.files import Source
from ckptdiff.core.tensors import InMemory, Stored, Tensor, Window, view

_MOST_PIECES = 64
_SUBCLASS = "torch._utils._rebuild_wrapper_subclass"
_META = "torch._utils._rebuild_meta_tensor_no_storage"


@dataclass(frozen=True)
class Storage:
    dtype: DType
    source: Source


class Wrapped(Window):
    """A DTensor or a ShardedTensor. As a tensor it is this file's block of it."""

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


class _Unpickler(InertUnpickler):
    def call(self, function: object, arguments: object, constructs: bool = False) -> Any:
        result = super().call(function, arguments, constructs)
        origin = origin_of(function)
        return Unread(origin) if _makes_tensor(origin, arguments) else result


def _makes_tensor(origin: str, arguments: Any) -> bool:
    """A function that we do not know: a later torch's, or that of a package for another device."""
    if not origin or origin == _SUBCLASS:
        return False
    if "rebuild" in origin.rpartition(".")[2]:
        from_torch = origin.startswith("torch") or "tensor" in origin
        return from_torch or any(isinstance(each, (Storage, Tensor)) for each in arguments)
    return any(isinstance(each, Storage) for each in arguments)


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
            "torch._utils._rebuild_tensor_v2": _tensor_with_flags,
            "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
            "torch._utils._rebuild_parameter": _first,
            "torch._utils._rebuild_parameter_with_state": _first,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
            "torch._utils._rebuild_qtensor": self._quantized,
            "torch._utils._rebuild_sparse_tensor": self._sparse,
            _META: _meta,
        }
        self._unpickler = _Unpickler(stream, self._seen, builders, self._storage)
        return self._unpickler.load()

    def _storage(self, reference: Any) -> Any:
        if reference[0] == "module":  # legacy files embed a class's source text beside it
            return reference[1]
        _, kind, key, _device, numel = reference[:5]
        dtype = BY_TORCH_STORAGE.get(origin_of(kind).rpartition(".")[2], UINT8)
        (numel,) = sizes([numel])
        return Storage(dtype, self._find_storage(storage_key(key), numel * dtype.itemsize))

    def _from_type(self, rebuild: object, kind: object, args: object, state: object) -> Any:
        inner = self._unpickler.call(rebuild, args)
        if origin_of(kind).endswith(".ShardedTensor"):
            self.rewritable = False
            return _sharded(state)
        if isinstance(inner, Record) and inner.origin == _SUBCLASS:
            self.rewritable = False
            inner.state = state
            if len(inner.attributes) > _MOST_PIECES:
                raise ValueError("a tensor subclass has too many attributes")
            if "_local_tensor" in inner.attributes:
                return Wrapped(sizes(inner.args[2]), inner.attributes)
            pieces = {k: v for k, v in inner.attributes.items() if isinstance(v, (Tensor, dict))}
            return pieces if _holds_tensor(pieces) else Unread(origin_of(kind) or _SUBCLASS)
        # A subclass that its own constructor builds is a tensor all the same.
        return Unread(origin_of(kind) or inner.origin) if isinstance(inner, Record) else inner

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


def _sharded(state: Any) -> Wrapped:
    """FSDP1 gives a rank one shard, or none if the tensor has fewer rows than there are ranks."""
    shards, whole = state[0], state[1].attributes
    if len(shards) > 1:
        raise Unsupported("ckptdiff does not read a ShardedTensor with several shards on one rank")
    shape = sizes(whole["size"])
    local, corner = InMemory(np.empty(0, np.float32)), (0,) * len(shape)
    if shards:
        local = shards[0].attributes["tensor"]
        corner = sizes(shards[0].attributes["metadata"].attributes["shard_offsets"])
    count = len(whole["shards_metadata"])
    return Wrapped(shape, {"_local_tensor": local, "corner": corner, "shards": count})


def _holds_tensor(pieces: dict[str, Any]) -> bool:
    """A shallow look, as a few bytes of a pickle can hand one large dict to many tensors."""
    inner = (islice(p.values(), _MOST_PIECES) for p in pieces.values() if isinstance(p, dict))
    return any(isinstance(p, Tensor) for level in (pieces.values(), *inner) for p in level)


def storage_key(key: object) -> str:
    if not isinstance(key, (str, int)):
        raise TypeError("a storage has an invalid key")
    return str(key)


def _first(value: object, *_: object) -> Any:
    return value


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else InMemory(np.array(float(value)))


def sizes(values: Any) -> tuple[int, ...]:
    if len(values) > 64 or not all(type(n) is int and 0 <= n < 2**63 for n in values):
        raise ValueError("a tensor has an invalid shape, stride or offset")
    return tuple(values)


def _tensor(storage: object, offset: object, shape: object, strides: object, *_: object) -> Tensor:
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


def _meta(dtype: object, shape: object, *_: object) -> Tensor:
    if math.prod(filter(None, shape := sizes(shape))) >= 2**63:
        raise ValueError("a tensor has an impossible shape")
    return Unread(_META, BY_NAME.get(origin_of(dtype).removeprefix("torch.")), shape)


def _flagged(tensor: Tensor, metadata: object = None, *_: object) -> Tensor:
    flags = metadata if isinstance(metadata, dict) else {}
    if any(flag not in ("neg", "conj") for flag in flags):
        return Unread("a tensor flag other than neg and conj")
    return Signed(tensor, bool(flags.get("neg")), bool(flags.get("conj"))) if flags else tensor


def _tensor_with_flags(
    storage: object, offset: object, shape: object, strides: object, *rest: object
) -> Tensor:
    return _flagged(_tensor(storage, offset, shape, strides), *rest[2:])


def _tensor_with_dtype(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Tensor:
    name = origin_of(rest[2]).removeprefix("torch.")
    if name == "float4_e2m1fn_x2":
        # torch counts bytes along the last axis where safetensors counts values.
        pairs = _tensor(Storage(UINT8, storage.source), offset, shape, strides)
        values = view(pairs, (*pairs.shape[:-1], 2 * (pairs.shape or (1,))[-1]))
        values.dtype = BY_NAME["float4_e2m1fn"]
        return values
    if name not in BY_NAME:
        if not name:
            raise ValueError("a tensor has no dtype")
        return Unread(f"the dtype torch.{name}")
    typed = Storage(BY_NAME[name], storage.source)
    return _flagged(_tensor(typed, offset, shape, strides), *rest[3:])
