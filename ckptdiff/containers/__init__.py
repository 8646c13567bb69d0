"""From bytes to tensor recipes. The container is recognised by content, never by file name."""

from __future__ import annotations

import re
from contextlib import suppress

from ckptdiff.containers import safetensors, torch_legacy, torch_zip
from ckptdiff.containers.walk import check_extent
from ckptdiff.core.checkpoint import Damage, WeightFile
from ckptdiff.core.errors import BeyondLimit, CkptdiffError, DamagedFile, Unreachable
from ckptdiff.core.files import Source

SNIFF_BYTES = 512


def read_file(source: Source) -> WeightFile:
    """Parse a file's structure. Whatever is wrong with it comes back as `damage`."""
    file = WeightFile(source, "unknown")
    try:
        _read(file)
    except DamagedFile as damage:
        file.root, file.damage = None, Damage.of(damage)
    except BeyondLimit as limit:
        file.root, file.damage = None, Damage("limit", source.name, f"{source.name} {limit}")
    if file.container == "torch" and file.damage:
        with suppress(DamagedFile):
            zipped = torch_zip.recognises(source.read(0, SNIFF_BYTES))
            (torch_zip if zipped else torch_legacy).note_calls(file)
    return file


def read_among_others(source: Source, *refusals: type[CkptdiffError]) -> WeightFile:
    """As read_file, but these refusals are damage too, so that they hide nothing in other files."""
    try:
        return read_file(source)
    except Unreachable:
        raise
    except refusals as error:
        return WeightFile(source, "unknown", damage=Damage("unreadable", source.name, str(error)))


def _read(file: WeightFile) -> None:
    source = file.source
    head = source.read(0, SNIFF_BYTES)
    for container in (torch_zip, torch_legacy, safetensors):
        if container.recognises(head):
            file.container = "safetensors" if container is safetensors else "torch"
            container.read(file)
            if file.container == "torch":
                check_extent(file.root, source.size)
            return
    file.damage = placeholder(source, head) or _unknown_container(source, head)
    if file.damage.form == "foreign" and head.startswith((b"\x80", b"c", b"(")):
        # torch.load would run a bare pickle before it noticed that the file is not its own.
        torch_legacy.note_calls(file)


def placeholder(source: Source, head: bytes) -> Damage | None:
    """What the file holds instead of any content, if it does."""
    name, start = source.name, head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if source.size == 0:
        return Damage("truncated", name, f"{name} is empty (0 bytes)", form="empty")
    if head.startswith(b"version https://git-lfs"):
        declared = re.search(rb"\nsize (\d+)", head)
        real = f" to a file of {int(declared[1]):,} bytes" if declared else ""
        return Damage("lfs-pointer", name, f"{name} is a Git LFS pointer{real}, not its content")
    if start.startswith((b"<!doctype html", b"<html", b"<?xml")):
        message = f"{name} is a web page, most likely a download's error or login page"
        return Damage("unreadable", name, message, form="web-page")
    if not head.strip(b"\0") and source.size >= 16:
        message = f"{name} begins with zeros: its space was reserved but never written"
        return Damage("unreadable", name, message, form="never-written")
    return None


def _unknown_container(source: Source, head: bytes) -> Damage:
    name, size = source.name, source.size
    if size < 16 and (not head.isascii() or b"\0" in head or size < 4):
        message = f"{name} ends after {size} bytes, inside its header"
        return Damage("truncated", name, message, form="header-cut")
    what = "neither a safetensors nor a PyTorch file"
    if head.startswith(b"GGUF"):
        what = "a GGUF file, where safetensors or a PyTorch file is expected"
    return Damage("unreadable", name, f"{name} is {what}", form="foreign")
