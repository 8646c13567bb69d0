"""Whether a run that is still training has removed or rewritten a checkpoint."""

from __future__ import annotations

import os
from contextlib import suppress

from ckptdiff.storage import LocalFolder, Location

# Each file's path, size and time of change. None once the checkpoint is gone.
Stamp = frozenset[tuple[str, int, int]] | None


def stamp(location: Location) -> Stamp:
    """It looks at the disk anew, unlike a folder's listing. Remote storage always looks alike."""
    if not isinstance(location.folder, LocalFolder):
        return frozenset()
    top = location.text
    below = (os.path.join(above, name) for above, _, names in os.walk(top) for name in names)
    files = set()
    for path in [top] if location.file else below:
        with suppress(OSError):
            status = os.stat(path)
            files.add((path, status.st_size, status.st_mtime_ns))
    return frozenset(files) if os.path.lexists(top) else None


def upheaval(location: Location, since: Stamp) -> str | None:
    """Why what was read since then says nothing about the checkpoint, if so."""
    now = stamp(location)
    if now is None or (since and now < since):
        return "it was removed while timeline read the run, as save_total_limit does"
    return "it was being written while timeline read the run" if now != since else None
