from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from ckptdiff.checkpoint import PARTITIONED, Damage, is_optimizer
from ckptdiff.diagnosis import Case, Diagnosis, Rule, advice, lossless
from ckptdiff.diagnosis.training import ARGUMENTS
from ckptdiff.errors import DamagedFile
from ckptdiff.findings import Severity
from ckptdiff.loaders.shards import absent
from ckptdiff.loaders.side_files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    MODEL_FILE,
    TRAINER_STATE,
    read_json,
)
from ckptdiff.loaders.training_files import STATE_FILE, state_file
from ckptdiff.names import brief, count, listing
from ckptdiff.storage import Folder

ORDER = 110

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
MISSING = Rule(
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
REPEATED = Rule(
    "header-key-repeated",
    "warning",
    "A safetensors header lists a name twice.",
    "The library takes the last entry, but another reader may take the first.",
    "Write the file anew: repair does, to an output that ends in .safetensors.",
)

_OTHER_JSON = re.compile(r".*(config|_results)\.json")
_RULES = {
    "limit": (LIMIT, "do not load it; get the file from a source that you trust"),
    "truncated": (TRUNCATED, "copy the file again from where it was saved"),
    "lfs-pointer": (
        LFS_POINTER,
        "run `git lfs pull` in the repository, or download the model again",
    ),
    "missing": (MISSING, "fetch what is missing from where the checkpoint was saved"),
    "unreadable": (UNREADABLE, "copy or download the file again"),
    "mixed-saves": (RANKS_DISAGREE, "collect the files of one save, or use another checkpoint"),
    "invalid-json": (INVALID_JSON, "correct the file by hand"),
    "encoding": (INVALID_JSON, "save the file as plain UTF-8"),
}
_REMEDIES: dict[str | None, str] = {
    "no-permission": "have its owner make it readable; safetensors saves for the owner alone",
    "broken-link": "copy the checkpoint again, following links, as cp -L does",
    "web-page": "download the file again",
    "never-written": "copy the file again from where it was saved",
    "encoding": "save the file as plain UTF-8",
}


def check(case: Case) -> Iterator[Diagnosis]:
    checkpoint = case.checkpoint
    source = case.draft.source
    damages = [*source.damage, *checkpoint.damage]
    if source.damage and source.index_name:  # with sound shards, index-wrong mends it
        damages += filter(None, [read_json(checkpoint.folder.find(source.index_name))[1]])
    for name in checkpoint.parts:
        # An optimizer in a single file is checked below, among the other state files.
        if name != case.part_name and (not is_optimizer(name) or checkpoint.layout in PARTITIONED):
            damages += checkpoint.part(name).damage
    damages = list({damage.message: damage for damage in damages}.values())
    for cause in dict.fromkeys((damage.kind, damage.form) for damage in damages):
        yield report([damage for damage in damages if (damage.kind, damage.form) == cause])
    for file in case.draft.source.files:
        if file.repeated_keys and not file.damage:
            yield REPEATED.found(
                f"{file.source.name} lists {brief(file.repeated_keys)} twice. The last entry is "
                "what loads.",
                tensors=file.repeated_keys,
                about_files=[file.source.name],
            )
    seen = {damage.file for damage in damages}
    if checkpoint.owns_folder:
        yield from _not_files(checkpoint.folder, seen)
    for name in checkpoint.folder.files:
        if name in seen or not (checkpoint.owns_folder or name == CONFIG):
            continue
        if name == TRAINER_STATE or (name.endswith(".json") and MODEL_FILE.fullmatch(name)):
            # A lone file is not at fault for the config beside it, unless that config is in use.
            if checkpoint.owns_folder or case.reference is None:
                yield from _check_json(case, name)
        elif _OTHER_JSON.fullmatch(name) and not checkpoint.folder.published:
            damage = read_json(checkpoint.folder.files[name])[1]
            if damage and damage.kind == "invalid-json":
                yield report([damage], " The weights do not depend on it.", "warning")
        elif STATE_FILE.fullmatch(name) and not checkpoint.folder.published:
            state = state_file(checkpoint, name)
            if state and (damage := state.damage):
                needed = name != "training_args.bin"
                effect = " The weights do not depend on it" + (
                    ", but a resume does; from_pretrained still loads them." if needed else "."
                )
                yield report([damage], effect, "error" if needed else "warning")


def _not_files(folder: Folder, reported: set[str]) -> Iterator[Diagnosis]:
    """Such as the links in a hub cache's snapshot that was copied without its blobs."""
    for name in (*folder.broken_links, *folder.folders):
        known = MODEL_FILE.fullmatch(name) or STATE_FILE.fullmatch(name) or name == TRAINER_STATE
        if known and name not in reported:
            needed = name not in (GENERATION_CONFIG, ARGUMENTS)
            yield report([absent(folder, name)], severity="error" if needed else "warning")


def report(damages: list[Damage], effect: str = "", severity: Severity = "error") -> Diagnosis:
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
    )


def found_while_reading(damage: DamagedFile) -> Diagnosis:
    remedy = advice(_REMEDIES.get(damage.form, _RULES["unreadable"][1]))
    return UNREADABLE.found(f"{damage}.", remedy, blocks_repair=True, file=damage.file)


def _check_json(case: Case, name: str) -> Iterator[Diagnosis]:
    content, damage = read_json(case.checkpoint.folder.files[name])
    if damage is None:
        return
    if content is not None:
        fix = lossless("save it as plain UTF-8", "its encoding shows, and its content is kept")
        mended = case.draft.with_files({name: content})
    elif (
        name == CONFIG
        and case.reference
        and (damage.kind == "lfs-pointer" or damage.form == "empty")
    ):
        fix = lossless(
            f"take the config of {case.reference.name}",
            "the file holds no settings",
            "if training changed a field that has no shape, MODEL's config does not know of it",
        )
        mended = replace(case.draft)
    else:
        yield report([damage])
        return
    yield INVALID_JSON.found(f"{damage.message}.", fix, mended=mended, about_files=[name])
