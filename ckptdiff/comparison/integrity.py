"""Checks tensors against the checksums of the archives that they lie in."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ckptdiff.containers.torch_zip import Entry
from ckptdiff.core.errors import CkptdiffError, DamagedFile
from ckptdiff.core.names import brief
from ckptdiff.core.tensors import Tensor, file_bytes
from ckptdiff.stats import Workers
from ckptdiff.stats.checksum import checksums

_ALWAYS_CHECKED_BYTES = 256 << 20


def failing_checksums(tensors: Mapping[str, Tensor], workers: Workers) -> dict[str, set[str]]:
    """For each file that has changed since it was written, the tensors affected."""
    users: dict[Entry, list[str]] = {}
    broken: dict[str, set[str]] = {}
    for name, tensor in tensors.items():
        try:
            for source in tensor.sources():
                if isinstance(source, Entry) and source not in users:
                    source.check_header()
                if isinstance(source, Entry):
                    users.setdefault(source, []).append(name)
        except DamagedFile as damage:
            broken.setdefault(damage.file, set()).add(name)
    # torch.serialization.set_crc32_options(False) leaves them zero.
    entries = [entry for entry in users if entry.crc]
    found = checksums([file_bytes(entry, 0, entry.size) for entry in entries], workers)
    for entry, crc in zip(entries, found, strict=True):
        if crc != entry.crc:
            broken.setdefault(entry.name, set()).update(users[entry])
    return broken


def check_few_changes(
    side: str, tensors: Mapping[str, Tensor], changed: Iterable[str | None], workers: Workers
) -> None:
    """Damage must not pass for training. Where most has changed, a second pass costs too much."""
    suspects = {name: tensors[name] for name in changed if name and name in tensors}
    size, total = (sum(t.nbytes for t in each.values()) for each in (suspects, tensors))
    if size <= max(_ALWAYS_CHECKED_BYTES, total // 10):
        for file, names in failing_checksums(suspects, workers).items():
            raise CkptdiffError(f"{side} is damaged: {file} fails its CRC check in {brief(names)}")
