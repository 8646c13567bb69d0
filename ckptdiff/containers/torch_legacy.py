"""torch.save's format before PyTorch 1.6: five pickles, then the storages one after another."""

from __future__ import annotations

import pickle

from ckptdiff.checkpoint import Damage, WeightFile
from ckptdiff.containers.inert import InertUnpickler
from ckptdiff.containers.torch_pickle import PICKLE_ERRORS, TorchPickle
from ckptdiff.errors import one_line
from ckptdiff.storage import Source

_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


class _Storage(Source):
    """Its place in the file is known only once the last pickle has been read."""

    def __init__(self, file: Source, size: int) -> None:
        self.name = file.name
        self.size = size
        self.start = -1
        self._file = file

    def read_into(self, offset: int, out: memoryview) -> None:
        self._file.read_into(self.start + offset, out)

    def file_position(self, offset: int) -> tuple[int, int] | None:
        return self._file.file_position(self.start + offset)


def recognises(head: bytes) -> bool:
    return head.startswith(b"\x80") and _MAGIC in head[:32]


def read(source: Source) -> WeightFile:
    file = WeightFile(source, "torch")
    storages: dict[str, _Storage] = {}
    main = TorchPickle(lambda key, size: storages.setdefault(key, _Storage(source, size)))
    try:
        with source.open() as stream:
            for _magic_version_and_system in range(3):
                InertUnpickler(stream).load()
            root = main.load(stream)
            keys = InertUnpickler(stream).load()
            end = stream.tell()
        for key in keys:
            storage = storages[str(key)]
            storage.start = end + 8  # after its element count
            end = storage.start + storage.size
        if any(storage.start < 0 for storage in storages.values()):
            raise ValueError("it omits a storage that a tensor uses")
    except PICKLE_ERRORS as error:
        cut = isinstance(error, (EOFError, pickle.UnpicklingError)) and (
            isinstance(error, EOFError) or "truncated" in str(error)
        )
        problem = "ends inside its list of tensors" if cut else f"is damaged: {one_line(error)}"
        file.damage = Damage(
            "truncated" if cut else "unreadable", source.name, f"{source.name} {problem}"
        )
        return file
    if end > source.size:
        message = f"{source.name} ends after {source.size:,} of its {end:,} bytes"
        file.damage = Damage("truncated", source.name, message)
    else:
        file.root, file.rewritable = root, main.rewritable
    return file
