"""What the header of a stored sound or image says. Nothing is decoded, and no path is followed."""

from __future__ import annotations

import io
import struct
import warnings
from dataclasses import dataclass

# Integers, floats, A-law, µ-law and "extensible": in these a block is one sample of each channel.
_PLAIN_WAV = (1, 3, 6, 7, 0xFFFE)


@dataclass(frozen=True)
class Sound:
    rate: int
    samples: int  # of one channel


@dataclass(frozen=True)
class Picture:
    mode: str
    height: int
    width: int


@dataclass(frozen=True)
class Unread:
    reason: str


@dataclass(frozen=True)
class Unusable:
    problem: str  # goes on from "has 2 rows"


def sound_in(content: bytes) -> Sound | Unread | Unusable:
    if not content:
        return Unusable("with an empty file")
    try:
        if content[:4] == b"RIFF" and content[8:12] == b"WAVE":
            sound = _wav(content)
        elif content[:4] == b"fLaC":
            (packed,) = struct.unpack_from(">Q", content, 18)
            samples = packed & ((1 << 36) - 1)  # 0 where the writer could not go back for it
            sound = Sound(packed >> 44, samples) if samples else None
        else:
            return Unread("only WAV and FLAC headers are read")
    except struct.error:
        return Unusable("with a sound file that ends within its header")
    return sound if sound and sound.rate else Unread("the header does not give the length")


def _wav(content: bytes) -> Sound | None:
    at, coding, rate, block = 12, 0, 0, 0
    while True:
        kind, size = struct.unpack_from("<4sI", content, at)
        at += 8
        if kind == b"fmt ":
            coding, _, rate, _, block = struct.unpack_from("<HHIIH", content, at)
        elif kind == b"data":
            # A writer to a pipe leaves the size at its largest, or at 0.
            size = min(size or len(content), len(content) - at)
            return Sound(rate, size // block) if block and coding in _PLAIN_WAV else None
        at += size + size % 2


def picture_in(content: bytes) -> Picture | Unread | Unusable:
    try:
        from PIL import Image
    except ImportError:
        return Unread("Pillow is not installed")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(io.BytesIO(content)) as image:
                return Picture(image.mode, image.height, image.width)
    except Exception:  # each of Pillow's readers fails in its own way
        return Unusable("with a file that Pillow does not open")
