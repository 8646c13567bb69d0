"""From bytes to tensor recipes. The container is recognised by content, never by file name."""

from __future__ import annotations

import re

from ckptdiff.checkpoint import Damage, DamageKind, WeightFile
from ckptdiff.containers import safetensors, torch_legacy, torch_zip
from ckptdiff.storage import Source

_SNIFF_BYTES = 512


def read_file(source: Source) -> WeightFile:
    """Parse a file's structure. Whatever is wrong with it comes back as `damage`."""
    head = source.read(0, _SNIFF_BYTES)
    for container in (torch_zip, torch_legacy, safetensors):
        if container.recognises(head):
            file: WeightFile = container.read(source)
            return file
    kind, message = _describe_stranger(head, source.size)
    return WeightFile(
        source, "unknown", damage=Damage(kind, source.name, f"{source.name} {message}")
    )


def _describe_stranger(head: bytes, size: int) -> tuple[DamageKind, str]:
    if size == 0:
        return "truncated", "is empty (0 bytes)"
    if head.startswith(b"version https://git-lfs"):
        declared = re.search(rb"\nsize (\d+)", head)
        real = f" to a file of {int(declared[1]):,} bytes" if declared else ""
        return "lfs-pointer", f"is a Git LFS pointer{real}, not the weights themselves"
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html", b"<?xml")):
        return "unreadable", "is a web page, most likely a download's error or login page"
    if head.startswith(b"GGUF"):
        return "unreadable", "is a GGUF file, which ckptdiff does not read"
    if not head.strip(b"\0") and size >= 16:
        return "unreadable", "begins with zeros: its space was reserved but never written"
    if size < 16 and not head.isascii():
        return "truncated", f"ends after {size} bytes, inside its header"
    return "unreadable", "is neither a safetensors nor a PyTorch file"
