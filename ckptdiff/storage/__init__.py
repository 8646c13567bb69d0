"""Where bytes live: files and folders on a disk or on the hub, behind one interface."""

from ckptdiff.core.files import Folder, Slice, Source, keep_open
from ckptdiff.storage.local import LocalFile, LocalFolder
from ckptdiff.storage.locate import Location, locate
from ckptdiff.storage.snapshot import watching_cache

__all__ = [
    "Folder",
    "LocalFile",
    "LocalFolder",
    "Location",
    "Slice",
    "Source",
    "keep_open",
    "locate",
    "watching_cache",
]
