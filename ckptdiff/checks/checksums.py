from __future__ import annotations

from collections.abc import Iterator

from ckptdiff.containers.torch_zip import Entry
from ckptdiff.diagnosis import Case, Diagnosis, Rule, advice
from ckptdiff.errors import DamagedFile
from ckptdiff.names import brief, count
from ckptdiff.stats.checksum import checksums
from ckptdiff.tensors import Tensor, file_bytes

ORDER = 900

MISMATCH = Rule(
    "checksum-mismatch",
    "error",
    "Bytes in a PyTorch zip archive are not the ones that were written.",
    "Each entry has a CRC-32, which torch.load does not check: the file loads, with wrong values. "
    "safetensors and the legacy format have no checksum.",
    "None, and repair never rewrites such a file, which would get a fresh checksum. Copy the file "
    "again.",
    loses_values=True,
)


def check(case: Case) -> Iterator[Diagnosis]:
    case.draft.source.fetch()
    if not case.options.reads_once:
        yield from check_weights(case)
    if case.minds_optimizer:
        yield from _check(case, case.training.optimizer.tensors, "optimizer")


def check_weights(case: Case) -> Iterator[Diagnosis]:
    return _check(case, case.checkpoint.part(case.part_name).tensors, "model")


def _check(case: Case, tensors: dict[str, Tensor], part: str) -> Iterator[Diagnosis]:
    users: dict[Entry, list[str]] = {}
    broken: dict[str, set[str]] = {}  # file: the tensors affected
    for name, tensor in tensors.items():
        if tensor in case.unreadable:
            continue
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
    found = checksums([file_bytes(entry, 0, entry.size) for entry in entries], case.options.workers)
    for entry, crc in zip(entries, found, strict=True):
        if crc != entry.crc:
            broken.setdefault(entry.name, set()).update(users[entry])
    for file, names in broken.items():
        case.unreadable.update(tensors[name] for name in names)
        yield MISMATCH.found(
            f"{file} has changed since it was written, in {count(len(names), 'tensor')} of the "
            f"{part}: {brief(names)}. It may well load, with wrong values.",
            advice("copy the file again from where it was saved"),
            tensors=names if part == "model" else (),
            about_files=[file] if part == "optimizer" else (),
            blocks_repair=part == "model" or part in case.draft.optimizers,
            file=file,
        )
