"""From bytes to tensor recipes. The container is recognised by content, never by file name."""

from __future__ import annotations

import re
from contextlib import suppress

from ckptdiff.checkpoint import Damage, DamageKind, WeightFile
from ckptdiff.containers import safetensors, torch_legacy, torch_zip
from ckptdiff.containers.inert import PICKLE_ERRORS, InertUnpickler
from ckptdiff.containers.walk import check_extent
from ckptdiff.errors import BeyondLimit
from ckptdiff.storage import Source

_SNIFF_BYTES = 512


def read_file(source: Source) -> WeightFile:
    """Parse a file's structure. Whatever is wrong with it comes back as `damage`."""
    head = source.read(0, _SNIFF_BYTES)
    for container in (torch_zip, torch_legacy, safetensors):
        if container.recognises(head):
            file = WeightFile(source, "safetensors" if container is safetensors else "torch")
            try:
                container.read(file)
                if file.container == "torch":
                    check_extent(file.root, source.size)
            except BeyondLimit as limit:
                file.root, file.damage = (
                    None,
                    Damage("limit", source.name, f"{source.name} {limit}"),
                )
            return file
    kind, form, message = _describe_stranger(head, source.size)
    file = WeightFile(
        source, "unknown", damage=Damage(kind, source.name, f"{source.name} {message}", form=form)
    )
    if form == "foreign" and head.startswith((b"\x80", b"c", b"(")):
        # torch.load would run a bare pickle before it noticed that the file is not its own.
        with suppress(BeyondLimit, *PICKLE_ERRORS), source.open() as stream:
            InertUnpickler(stream, file.globals).load()
    return file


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
