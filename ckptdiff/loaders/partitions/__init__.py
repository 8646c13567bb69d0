"""Weights that several ranks wrote a share of. They are read in place, with no process group."""

from __future__ import annotations

from ckptdiff.loaders.partitions import dcp, dtensor, zero
from ckptdiff.loaders.partitions.common import Partitions
from ckptdiff.storage import Folder

__all__ = ["Partitions", "find_partitions"]


def find_partitions(folder: Folder) -> Partitions | None:
    return zero.find(folder) or dcp.find(folder) or dtensor.find(folder)
