"""The part of a file that is worth mutating: a zip's pickle, a safetensors header, or all of it."""

import io
import zipfile

from ckptdiff.containers import safetensors


def _is_one_archive(file):
    return file.startswith(b"PK") and file.count(b"PK\x05\x06") == 1  # a .distcp holds several


def _header_end(file):
    return 8 + int.from_bytes(file[:8], "little")


def content_of(file):
    if safetensors.recognises(file):
        return file[8 : _header_end(file)]
    if not _is_one_archive(file):
        return file
    with zipfile.ZipFile(io.BytesIO(file)) as archive:
        return archive.read(next(n for n in archive.namelist() if n.endswith("data.pkl")))


def with_content(file, content):
    """The file around another content, with its lengths and checksums made to fit."""
    if safetensors.recognises(file):
        return len(content).to_bytes(8, "little") + content + file[_header_end(file) :]
    if not _is_one_archive(file):
        return content
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(file)) as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            new.writestr(name, content if name.endswith("data.pkl") else old.read(name))
    return out.getvalue()
