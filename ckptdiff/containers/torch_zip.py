"""The zip archive that torch.save has written since PyTorch 1.6."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from functools import cached_property

from ckptdiff.checkpoint import Damage, WeightFile
from ckptdiff.containers.torch_pickle import PICKLE_ERRORS, TorchPickle
from ckptdiff.errors import CkptdiffError, NotACheckpoint, one_line
from ckptdiff.storage import Source
from ckptdiff.storage.base import Seeking, with_handle

MAX_PICKLE_BYTES = 1 << 30
_ENTRY_MAGIC = b"PK\x03\x04"
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, RuntimeError, OSError, EOFError, struct.error)


def recognises(head: bytes) -> bool:
    return head.startswith(_ENTRY_MAGIC)


def read(source: Source) -> WeightFile:
    file = WeightFile(source, "torch")
    try:
        archive = zipfile.ZipFile(source.open())
    except (*_ZIP_ERRORS, ValueError):
        message = (
            f"{source.name} is a zip archive without its directory: it ends after "
            f"{source.size:,} bytes, before the save or the copy was finished"
        )
        file.damage = Damage("truncated", source.name, message)
        return file
    try:
        _read_archive(archive, file)
    except (*_ZIP_ERRORS, *PICKLE_ERRORS) as error:
        message = f"{source.name} is a damaged PyTorch archive: {one_line(error)}"
        file.damage = Damage("unreadable", source.name, message)
    return file


def _read_archive(archive: zipfile.ZipFile, file: WeightFile) -> None:
    entries = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "data.pkl" not in entries:
        raise ValueError("it has no data.pkl, so torch.save did not write it")
    if "constants.pkl" in entries:
        raise NotACheckpoint(f"{file.source.name} is a TorchScript program; save its state_dict()")
    if "byteorder" in entries and archive.open(entries["byteorder"]).read(3) == b"big":
        raise CkptdiffError(f"{file.source.name} is big-endian, which ckptdiff does not read")
    if entries["data.pkl"].file_size > MAX_PICKLE_BYTES:
        raise ValueError(f"its pickle is larger than the limit of {MAX_PICKLE_BYTES:,} bytes")
    members: dict[str, Source] = {}

    def find_storage(key: str, nbytes: int) -> Source:
        if key not in members:
            info = entries.get(f"data/{key}")
            if info is None or info.file_size < nbytes:
                raise ValueError(f"storage {key} is absent or too short")
            if info.header_offset + info.compress_size > file.source.size:
                raise ValueError(f"storage {key} lies beyond the end of the file")
            stored = info.compress_type == zipfile.ZIP_STORED
            members[key] = Member(file.source, info) if stored else _Deflated(file.source, info)
        return members[key]

    pickle = TorchPickle(find_storage)
    file.root = pickle.load(io.BytesIO(archive.read(entries["data.pkl"])))
    file.rewritable = pickle.rewritable


class Member(Source):
    """An uncompressed entry. Finding its data takes a read, which a mere listing never pays."""

    def __init__(self, archive: Source, info: zipfile.ZipInfo) -> None:
        self.name = archive.name
        self.size = min(info.file_size, info.compress_size)
        self.archive = archive
        self._header_offset = info.header_offset

    @cached_property
    def start(self) -> int:
        header = self.archive.read(self._header_offset, 30)
        if len(header) < 30 or not header.startswith(_ENTRY_MAGIC):
            raise CkptdiffError(f"{self.name} is damaged at byte {self._header_offset:,}")
        name_length, extra_length = struct.unpack("<HH", header[26:])
        return int(self._header_offset + 30 + name_length + extra_length)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.archive.read_into(self.start + offset, out)

    def file_position(self, offset: int) -> tuple[int, int] | None:
        return self.archive.file_position(self.start + offset)


class _Deflated(Source):
    """torch.save never compresses, but torch.load accepts an archive that was zipped again."""

    def __init__(self, archive: Source, info: zipfile.ZipInfo) -> None:
        self.name = archive.name
        self.size = info.file_size
        self._archive = archive
        self._info = info

    def _open(self) -> Seeking:
        return Seeking(zipfile.ZipFile(self._archive.open()).open(self._info))

    def read_into(self, offset: int, out: memoryview) -> None:
        try:
            done = with_handle(self, self._open, offset, out)
        except _ZIP_ERRORS as error:
            raise CkptdiffError(f"{self.name} is damaged: {one_line(error)}") from error
        if done < len(out):
            raise CkptdiffError(f"{self.name} is damaged: {self._info.filename} ends early")
