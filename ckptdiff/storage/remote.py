"""Object stores and whatever else fsspec reaches, read by range."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ckptdiff.core.errors import CkptdiffError, Unreachable, one_line
from ckptdiff.core.files import MACOS_ATTRIBUTES, Folder, Source, with_handle
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.secrets import masked
from ckptdiff.storage.retry import TRANSIENT, rate_limit, retrying, status_of

Result = TypeVar("Result")

# A request costs as much as some megabytes, so reading values asks for more than one chunk.
_BULK_READ_BYTES, _READ_AHEAD_BYTES = 256 << 10, 8 << 20
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_S3_OPTIONS = {"config_kwargs": {"retries": {"max_attempts": 1}, "connect_timeout": 10}}


def open_url(url: str) -> tuple[Folder, Source | None]:
    import fsspec

    scheme = url.partition("://")[0]
    options = _S3_OPTIONS if _EXTRAS.get(scheme) == "s3" else {}
    try:
        system, path = fsspec.core.url_to_fs(url, use_listings_cache=False, **options)
    except ImportError as error:
        remedy = f"ckptdiff's [{_EXTRAS[scheme]}] extra" if scheme in _EXTRAS else one_line(error)
        raise CkptdiffError(
            f"{scheme}:// needs a package that is not installed: {remedy}"
        ) from error
    except ValueError as error:
        raise CkptdiffError(f"{url}: {one_line(error)}") from error
    url, path = url.rstrip("/"), path.rstrip("/")
    info = _retrying(url, lambda: system.info(path))
    if info["type"] == "directory":
        return RemoteFolder(system, path, url), None
    above = (_without_query(each).rpartition("/")[0] for each in (path, url))
    folder = RemoteFolder(system, *above)
    file = RemoteFile(system, path, url, info["size"])
    try:
        folder.files[file.name] = file
    except Unreachable as error:  # reading one object may be allowed where listing is not
        if _may_pass(error.__cause__ or error):
            raise
        folder.entries = []
        folder.files[file.name] = file
    return folder, file


def _without_query(key: str) -> str:
    """A signature is no part of a file's name, and may hold slashes."""
    return key.partition("?")[0] if key.startswith(("http://", "https://")) else key


def _is_refusal(error: BaseException) -> bool:
    return isinstance(error, PermissionError) or "credential" in repr(error).lower()


def _may_pass(error: BaseException) -> bool:
    if status := status_of(error):  # over HTTP, fsspec calls any failure a FileNotFoundError
        return status in TRANSIENT
    return not (isinstance(error, FileNotFoundError) or _is_refusal(error))


def _retrying(url: str, request: Callable[[], Result]) -> Result:
    try:
        return retrying(request, _may_pass)
    except Exception as error:  # each backend has exceptions of its own
        if status_of(error) == 429:
            message = f"cannot read {url}: the server {rate_limit(error)}"
        elif isinstance(error, FileNotFoundError) and status_of(error) in (None, 404):
            message = f"no such object or folder: {url}"
        elif _is_refusal(error):
            message = f"cannot read {url}: credentials are missing or were refused"
            message += f" ({one_line(error, 120)})"
        else:
            cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
            message = f"cannot read {url}: {one_line(cause or error)}"
        raise Unreachable(message) from error


class RemoteFolder(Folder):
    def __init__(self, system: Any, key: str, url: str) -> None:
        self.path = url
        self._system = system
        self._key = key

    @cached_property
    def entries(self) -> list[tuple[str, dict[str, Any]]]:
        listed = _retrying(self.path, lambda: self._system.ls(self._key, detail=True))
        below = (entry for entry in listed if entry["name"].rstrip("/") != self._key)
        named = ((entry["name"].rstrip("/").rpartition("/")[2], entry) for entry in below)
        # An object's key is any text, but these names become paths in a repaired copy.
        return sorted((n for n in named if n[0] not in ("", ".", "..")), key=lambda n: n[0])

    @cached_property
    def files(self) -> dict[str, Source]:
        return {
            name: RemoteFile(self._system, entry["name"], self.path_of(name), entry["size"])
            for name, entry in self.entries
            if entry["type"] != "directory" and not name.startswith(MACOS_ATTRIBUTES)
        }

    @cached_property
    def folders(self) -> dict[str, Folder]:
        return {
            name: RemoteFolder(self._system, f"{self._key}/{name}", self.path_of(name))
            for name, entry in self.entries
            if entry["type"] == "directory"
        }

    @property
    def name(self) -> str:
        return masked(self.path).rpartition("/")[2]  # at the top, it is the host with its login

    @property
    def parent(self) -> Folder | None:
        key = self._key.rpartition("/")[0]
        return RemoteFolder(self._system, key, self.path.rpartition("/")[0]) if key else None


class RemoteFile(Source):
    def __init__(self, system: Any, key: str, url: str, size: int | None) -> None:
        self.name = _without_query(key).rpartition("/")[2]
        self._system = system
        self._key = key
        self._url = url
        if size is not None:
            self.size = size

    def __getattr__(self, name: str) -> Any:
        if name != "size":
            raise AttributeError(name)
        # An HTTP index lists no sizes; ask only about the files that are read.
        size = _retrying(self._url, lambda: self._system.info(self._key))["size"]
        if size is None:
            raise Unreachable(f"the server does not say how large {self._url} is; download it")
        self.size = size
        return size

    @property
    def at_hand(self) -> bool:
        return False

    def read_into(self, offset: int, out: memoryview) -> None:
        with_handle(self, lambda: _ReadAhead(self), offset, out)

    def request(self, start: int, stop: int) -> bytes:
        def get() -> bytes:
            data: bytes = self._system.cat_file(self._key, start=start, end=stop)
            if len(data) != stop - start:
                raise OSError(f"received {len(data):,} bytes of a range of {stop - start:,}")
            return data

        return _retrying(self._url, get)


class _ReadAhead:
    def __init__(self, file: RemoteFile) -> None:
        self._file = file
        self._start = 0
        self._data = b""

    def read_at(self, offset: int, out: memoryview) -> int:
        if not self._start <= offset <= self._start + len(self._data) - len(out):
            # Only after a first bulk read: a large header must not pull weights with it.
            bulk = min(len(out), len(self._data)) >= _BULK_READ_BYTES
            ahead = min(_READ_AHEAD_BYTES, self._file.size - offset) if bulk else 0
            self._data = self._file.request(offset, offset + max(len(out), ahead))
            self._start = offset  # only now, as the request may fail
        out[:] = memoryview(self._data)[offset - self._start :][: len(out)]
        return len(out)

    def close(self) -> None:
        self._data = b""
