"""Hub repositories: the cache first, range requests for headers, downloads only for values."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, utils

from ckptdiff.errors import CkptdiffError, one_line
from ckptdiff.storage.base import Folder, Source
from ckptdiff.storage.local import LocalFile, LocalFolder

Result = TypeVar("Result")

_FIRST_WAIT_SECONDS = 0.5
_BLOCK = 100_000  # most headers fit in the first request
_TEXT_FILES = (".json", ".txt", ".jinja")
_ATTEMPTS = 4
_TRANSIENT = (429, 500, 502, 503, 504)


def open_repo(repo: str, revision: str | None) -> Folder:
    label = f"{repo}@{revision}" if revision else repo
    try:
        ask = partial(hub.HfApi().model_info, repo, revision=revision, files_metadata=True)
        info = _retrying(partial(ask, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT), _TRANSIENT)
    except Exception as error:  # the HTTP library, and so its exceptions, differ between releases
        snapshot = _cached_snapshot(repo, revision)
        if snapshot is None:
            raise CkptdiffError(f"{label} is not a local path, and {_explain(error)}") from error
        snapshot.published = True
        return snapshot
    sources: dict[str, Source] = {
        sibling.rfilename: HubFile(repo, revision, info.sha, sibling.rfilename, sibling.size)
        for sibling in info.siblings or ()
        if not {"", ".", ".."}.intersection(re.split(r"[/\\]", sibling.rfilename))
    }
    return HubFolder(label, sources)


def _retrying(request: Callable[[], Result], statuses: tuple[int | None, ...]) -> Result:
    """None among the statuses stands for no answer at all."""
    for attempt in range(_ATTEMPTS - 1):
        try:
            return request()
        except Exception as error:
            if isinstance(error, CkptdiffError) or _status(error) not in statuses:
                raise
            time.sleep(_FIRST_WAIT_SECONDS * 2**attempt)
    return request()


def _cached_snapshot(repo: str, revision: str | None) -> LocalFolder | None:
    # snapshot_download(local_files_only=True) refuses a partial snapshot, and ours usually are.
    for name in ("config.json", "adapter_config.json", "model.safetensors", "pytorch_model.bin"):
        try:
            path = hub.try_to_load_from_cache(repo, name, revision=revision)
        except ValueError:
            return None
        if isinstance(path, str):
            return LocalFolder(os.path.dirname(path))
    return None


def _status(error: BaseException | None) -> int | None:
    while error is not None:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(status, int):
            return status
        error = error.__cause__
    return None


def _explain(error: Exception) -> str:
    if constants.HF_HUB_OFFLINE:
        return "the hub cache lacks it while offline mode is on (HF_HUB_OFFLINE)"
    if any(isinstance(e, hub.errors.GatedRepoError) for e in (error, error.__cause__)):
        return "the repository is gated: accept its terms on the hub, then run `hf auth login`"
    if isinstance(error, hub.errors.RevisionNotFoundError):
        return "the hub repository has no such revision"
    if isinstance(error, hub.errors.DisabledRepoError):
        return "the hub has disabled the repository"
    status = _status(error)
    if status in (401, 403, 404):
        return (
            f"the hub has no such model or revision, or your token may not read it (HTTP {status})"
        )
    if status == 429:
        return "the hub is limiting your requests (HTTP 429); log in or try again later"
    return f"the hub did not answer: {one_line(error)}"


class HubFolder(Folder):
    published = True

    def __init__(self, path: str, sources: dict[str, Source]) -> None:
        self.path = path
        self._sources = sources

    @cached_property
    def files(self) -> dict[str, Source]:
        return {name: source for name, source in self._sources.items() if "/" not in name}

    @cached_property
    def folders(self) -> dict[str, Folder]:
        below: dict[str, dict[str, Source]] = {}
        for path, source in self._sources.items():
            name, _, rest = path.partition("/")
            if rest:
                below.setdefault(name, {})[rest] = source
        return {name: HubFolder(self.path_of(name), files) for name, files in below.items()}


class HubFile(Source):
    def __init__(
        self, repo: str, revision: str | None, commit: str | None, path: str, size: int | None
    ) -> None:
        self.name = path.rpartition("/")[2]
        self._repo = repo
        self._revision = revision
        self._commit = commit or revision
        self._path = path
        self._url = hub.hf_hub_url(repo, path, revision=self._commit)
        self._block = (0, b"")
        if size is not None:
            self.size = size

    def __getattr__(self, name: str) -> Any:
        if name != "size":
            raise AttributeError(name)
        # Some mirrors list files without their sizes; ask only about those that are read.
        try:
            remote = None if self._local else hub.get_hf_file_metadata(self._url, timeout=30)
        except Exception as error:
            raise self._failure(error) from error
        self.size = self._local.size if self._local else (remote and remote.size) or 0
        return self.size

    @cached_property
    def _local(self) -> LocalFile | None:
        path = hub.try_to_load_from_cache(self._repo, self._path, revision=self._commit)
        return LocalFile(path) if isinstance(path, str) else None

    @property
    def at_hand(self) -> bool:
        return self._local is not None

    def fetch(self) -> None:
        if self._local is None:
            try:
                # By the user's revision, so that the cache learns the ref and works offline.
                path = hub.hf_hub_download(self._repo, self._path, revision=self._revision)
                if self._commit != self._revision and self._commit not in Path(path).parts:
                    # A push since the listing: the headers that were read are the older commit's.
                    path = hub.hf_hub_download(self._repo, self._path, revision=self._commit)
            except Exception as error:
                raise self._failure(error) from error
            self._local = LocalFile(str(path))

    def read_into(self, offset: int, out: memoryview) -> None:
        if self.name.endswith(_TEXT_FILES):
            self.fetch()
        if self._local is not None:
            self._local.read_into(offset, out)
            return
        start, data = self._block
        if not start <= offset <= start + len(data) - len(out):
            stop = min(offset + max(len(out), _BLOCK), self.size)
            start, data = self._block = offset, self._request(offset, stop)
        out[:] = data[offset - start : offset - start + len(out)]

    def file_position(self, offset: int) -> tuple[int, int] | None:
        return self._local.file_position(offset) if self._local else None

    def _request(self, start: int, stop: int) -> bytes:
        try:
            return _retrying(partial(self._get_range, start, stop), (None, *_TRANSIENT))
        except CkptdiffError:
            raise
        except Exception as error:
            raise self._failure(error) from error

    def _get_range(self, start: int, stop: int) -> bytes:
        headers = {
            **utils.build_hf_headers(),
            "Range": f"bytes={start}-{stop - 1}",
            "Accept-Encoding": "identity",
        }
        session: Any = utils.get_session()
        options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        # Streamed, so that a server which ignores the range cannot make us take the whole file.
        if callable(session.stream):  # httpx from huggingface_hub 1.0 on, requests before
            request = session.stream("GET", self._url, follow_redirects=True, **options)
        else:
            request = session.get(self._url, stream=True, **options)
        with request as response:
            utils.hf_raise_for_status(response)
            if response.status_code != 206 and stop - start < self.size:
                raise CkptdiffError(
                    f"the server of {self._repo} ignores range requests; "
                    f"download the model first: hf download {self._repo}"
                )
            data = bytearray()
            pieces = response.iter_bytes if callable(session.stream) else response.iter_content
            for piece in pieces(_BLOCK):
                data += piece
                if len(data) > stop - start:
                    break
        if len(data) != stop - start:
            raise OSError(f"received {len(data)} bytes of {stop - start}")
        return bytes(data)

    def _failure(self, error: Exception) -> CkptdiffError:
        return CkptdiffError(f"cannot read {self._path} of {self._repo}: {_explain(error)}")
