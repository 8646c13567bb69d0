"""The rule and the remedy for each kind of damage, for whichever check comes upon it."""

from __future__ import annotations

from ckptdiff.core.checkpoint import Damage
from ckptdiff.core.errors import DamagedFile, DamageForm, DamageKind
from ckptdiff.core.findings import Severity
from ckptdiff.core.names import count, listing
from ckptdiff.diagnosis.rule import Diagnosis, Rule, advice
from ckptdiff.loaders.side_files import ADAPTER_CONFIG, CONFIG

TRUNCATED = Rule(
    "file-truncated",
    "error",
    "A file ends before its content does.",
    "The process was killed while saving, the disk filled up, or a copy was interrupted. For "
    "safetensors the finding lists the tensors that were cut off.",
    "None: the bytes are gone. Padding the file would make it load with wrong values. verify "
    "names a sound checkpoint of the same run if there is one.",
    loses_values=True,
)
LFS_POINTER = Rule(
    "lfs-pointer",
    "error",
    "A file is a Git LFS pointer instead of the real content.",
    "The repository was cloned without Git LFS. Loaders report a header that is too large.",
    "Fetch the real file with `git lfs pull`, or download the model with `hf download`.",
)
FILE_MISSING = Rule(
    "file-missing",
    "error",
    "A shard or another file that the checkpoint needs is not there.",
    "The index or the numbering of the other files shows that it was written. On several machines "
    "without shared storage, each holds only its own part.",
    "Collect the file from where it was saved. Its tensors are never filled in from a base model.",
    loses_values=True,
)
UNREADABLE = Rule(
    "file-unreadable",
    "error",
    "A file is not what its name says, or its structure is damaged.",
    "For example a saved error page, a header that contradicts itself, or bytes after the last "
    "tensor. The message says which.",
    "Copy or download the file again.",
    loses_values=True,
)
INVALID_JSON = Rule(
    "invalid-json",
    "error",
    "A JSON file cannot be parsed, or is in an encoding that transformers refuses.",
    "Usually a hand edit: a trailing comma, or an editor that adds a byte-order mark. The message "
    "gives the position.",
    "repair saves a wrongly encoded file as plain UTF-8, and with `--against` replaces an empty "
    "config.json. Other files need correcting by hand.",
)

LIMIT = Rule(
    "limit-exceeded",
    "error",
    "A file asks for more than any real checkpoint does, so it was not read.",
    "Such as millions of tensors, nesting without end, or a small file that unpacks to a huge one. "
    "docs/security.md lists the limits.",
    "None. Do not load the file with anything else either.",
)
RANKS_DISAGREE = Rule(
    "ranks-disagree",
    "error",
    "The ranks' files are not all of one save.",
    "They state different steps or meshes, or values that two of them hold differ. A save was "
    "killed while it overwrote an earlier one, or files of two saves were collected in one folder. "
    "It is a warning if only a few tensors differ, as when each rank keeps a buffer of its own.",
    "None: joined, they would give a model that never existed. verify names a sound checkpoint "
    "of the same run if there is one.",
    loses_values=True,
)
_RULES: dict[DamageKind, tuple[Rule, str]] = {
    "limit": (LIMIT, "do not load it; get the file from a source that you trust"),
    "truncated": (TRUNCATED, "copy the file again from where it was saved"),
    "lfs-pointer": (
        LFS_POINTER,
        "run `git lfs pull` in the repository, or download the model again",
    ),
    "missing": (FILE_MISSING, "fetch what is missing from where the checkpoint was saved"),
    "unreadable": (UNREADABLE, "copy or download the file again"),
    "mixed-saves": (RANKS_DISAGREE, "collect the files of one save, or use another checkpoint"),
    "invalid-json": (INVALID_JSON, "correct the file by hand"),
    "encoding": (INVALID_JSON, "save the file as plain UTF-8"),
}
_REMEDIES: dict[DamageForm | None, str] = {
    "no-permission": "have its owner make it readable; safetensors saves for the owner alone",
    "broken-link": "copy the checkpoint again, following links, as cp -L does",
    "web-page": "download the file again",
    "never-written": "copy the file again from where it was saved",
    "encoding": "save the file as plain UTF-8",
}


def report(
    damages: list[Damage], effect: str = "", severity: Severity = "error", part: str | None = None
) -> Diagnosis:
    rule, remedy = _RULES[damages[0].kind]
    remedy = _REMEDIES.get(damages[0].form, remedy)
    files = [damage.file for damage in damages]
    more = f" The same goes for {count(len(files) - 1, 'more file')}: {listing(files[1:])}."
    return rule.found(
        f"{damages[0].message}.{more if files[1:] else ''}{effect}",
        advice(remedy),
        tensors=(name for damage in damages for name in damage.lost),
        severity=severity,
        about_files=files,
        # Nothing may replace settings that cannot be read.
        blocks_repair=files[0] in (CONFIG, ADAPTER_CONFIG) or damages[0].form == "suspect-weights",
        damage=damages[0].form or damages[0].kind,
        part=part,
    )


def found_while_reading(damage: DamagedFile) -> Diagnosis:
    remedy = advice(_REMEDIES.get(damage.form, _RULES["unreadable"][1]))
    return UNREADABLE.found(f"{damage}.", remedy, blocks_repair=True, file=damage.file)
