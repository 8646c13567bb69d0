"""From bytes to tensor recipes. The container is recognised by content, never by file name."""

from __future__ import annotations

import re
from contextlib import suppress

from ckptdiff.checkpoint import Damage, DamageKind, WeightFile
from ckptdiff.containers import safetensors, torch_legacy, torch_zip
from ckptdiff.containers.walk import check_extent
from ckptdiff.errors import BeyondLimit, CkptdiffError, DamagedFile
from ckptdiff.storage import Source

_SNIFF_BYTES = 512


def read_file(source: Source) -> WeightFile:
    """Parse a file's structure. Whatever is wrong with it comes back as `damage`."""
    file = WeightFile(source, "unknown")
    try:
        _read(file)
    except DamagedFile as damage:
        file.root, file.damage = None, Damage("unreadable", source.name, str(damage))
    except BeyondLimit as limit:
        file.root, file.damage = None, Damage("limit", source.name, f"{source.name} {limit}")
    if file.container == "torch" and file.damage:
        with suppress(DamagedFile):
            zipped = torch_zip.recognises(source.read(0, _SNIFF_BYTES))
            (torch_zip if zipped else torch_legacy).note_calls(file)
    return file


def read_among_others(source: Source, *refusals: type[CkptdiffError]) -> WeightFile:
    """As read_file, but these refusals are damage too, so that they hide nothing in other files."""
    try:
        return read_file(source)
    except refusals as error:
        return WeightFile(source, "unknown", damage=Damage("unreadable", source.name, str(error)))


def _read(file: WeightFile) -> None:
    source = file.source
    head = source.read(0, _SNIFF_BYTES)
    for container in (torch_zip, torch_legacy, safetensors):
        if container.recognises(head):
            file.container = "safetensors" if container is safetensors else "torch"
            container.read(file)
            if file.container == "torch":
                check_extent(file.root, source.size)
            return
    kind, form, message = _describe_stranger(head, source.size)
    file.damage = Damage(kind, source.name, f"{source.name} {message}", form=form)
    if form == "foreign" and head.startswith((b"\x80", b"c", b"(")):
        # torch.load would run a bare pickle before it noticed that the file is not its own.
        torch_legacy.note_calls(file)


def _describe_stranger(head: bytes, size: int) -> tuple[DamageKind, str | None, str]:
    if size == 0:
        return "truncated", "empty", "is empty (0 bytes)"
    if head.startswith(b"version https://git-lfs"):
        declared = re.search(rb"\nsize (\d+)", head)
        real = f" to a file of {int(declared[1]):,} bytes" if declared else ""
        return "lfs-pointer", None, f"is a Git LFS pointer{real}, not the weights themselves"
    if (
        head.lstrip(b"\xef\xbb\xbf \t\r\n")
        .lower()
        .startswith((b"<!doctype html", b"<html", b"<?xml"))
    ):
        return (
            "unreadable",
            "web-page",
            "is a web page, most likely a download's error or login page",
        )
    if head.startswith(b"GGUF"):
        return "unreadable", "foreign", "is a GGUF file, which ckptdiff does not read"
    if not head.strip(b"\0") and size >= 16:
        return (
            "unreadable",
            "never-written",
            "begins with zeros: its space was reserved but never written",
        )
    if size < 16 and (not head.isascii() or b"\0" in head or size < 4):
        return "truncated", "header-cut", f"ends after {size} bytes, inside its header"
    return "unreadable", "foreign", "is neither a safetensors nor a PyTorch file"
