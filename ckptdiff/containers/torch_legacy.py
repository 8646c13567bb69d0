"""torch.save's format before PyTorch 1.6: five pickles, then the storages one after another."""

from __future__ import annotations

from ckptdiff.containers.inert import PICKLE_ERRORS, InertUnpickler, note_globals
from ckptdiff.containers.torch_pickle import TorchPickle, storage_key
from ckptdiff.core.checkpoint import Damage, WeightFile
from ckptdiff.core.errors import one_line
from ckptdiff.core.files import Source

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


def read(file: WeightFile) -> None:
    source = file.source
    storages: dict[str, _Storage] = {}
    main = TorchPickle(
        lambda key, size: storages.setdefault(key, _Storage(source, size)), file.globals
    )
    try:
        with source.open() as stream:
            for _magic_version_and_system in range(3):
                InertUnpickler(stream, file.globals).load()
            root = main.load(stream)
            keys = InertUnpickler(stream, file.globals).load()
            end = stream.tell()
        for key in keys:
            storage = storages[storage_key(key)]
            storage.start = end + 8  # after its element count
            end = storage.start + storage.size
        if any(storage.start < 0 for storage in storages.values()):
            raise ValueError("it omits a storage that a tensor uses")
    except PICKLE_ERRORS as error:
        cut = isinstance(error, EOFError)
        problem = "ends inside its list of tensors" if cut else f"is damaged: {one_line(error)}"
        file.damage = Damage(
            "truncated" if cut else "unreadable",
            source.name,
            f"{source.name} {problem}",
            form="header-cut" if cut else None,
        )
        return
    if end > source.size:
        message = f"{source.name} ends after {source.size:,} of its {end:,} bytes"
        file.damage = Damage("truncated", source.name, message, form="data-cut")
    else:
        file.root, file.rewritable = root, main.rewritable


def note_calls(file: WeightFile) -> None:
    with file.source.open() as stream:
        note_globals(stream, file.globals, pickles=5)
