from __future__ import annotations

import re
from dataclasses import replace

from ckptdiff.core.checkpoint import Config, is_optimizer
from ckptdiff.core.files import Folder
from ckptdiff.core.grouping import grouped
from ckptdiff.core.names import brief
from ckptdiff.diagnosis import Case, Effects, Rule, lossless
from ckptdiff.diagnosis.damage import INVALID_JSON, report
from ckptdiff.lineage.finder import saves_of_its_run
from ckptdiff.loaders.shards import absent
from ckptdiff.loaders.side_files import (
    CONFIG,
    GENERATION_CONFIG,
    MODEL_FILE,
    TRAINER_STATE,
    is_model_config,
    json_object,
    read_json,
)
from ckptdiff.loaders.training_arguments import ARGUMENTS
from ckptdiff.loaders.training_files import STATE_FILE, state_file

REPEATED = Rule(
    "header-key-repeated",
    "warning",
    "A safetensors header lists a name twice.",
    "The library takes the last entry, but another reader may take the first.",
    "Write the file again: repair does, to an output that ends in .safetensors.",
)

_OTHER_JSON = re.compile(r".*(config|_results)\.json")


def check(case: Case) -> Effects:
    checkpoint = case.checkpoint
    source = case.draft.source
    damages = [*source.damage, *checkpoint.damage]
    if source.damage and source.index_name:  # with sound shards, index-wrong fixes it
        damages += filter(None, [read_json(checkpoint.folder.find(source.index_name))[1]])
    for name in checkpoint.parts:
        # An optimizer in a single file is checked below, among the other state files.
        if name != case.part_name and (not is_optimizer(name) or checkpoint.format.partitioned):
            damages += checkpoint.part(name).damage
    damages = list({damage.message: damage for damage in damages}.values())
    yield from map(report, grouped(damages, lambda damage: (damage.kind, damage.form)).values())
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


def _not_files(folder: Folder, reported: set[str]) -> Effects:
    """Such as the links in a hub cache's snapshot that was copied without its blobs."""
    for name in (*folder.broken_links, *folder.folders):
        known = MODEL_FILE.fullmatch(name) or STATE_FILE.fullmatch(name) or name == TRAINER_STATE
        if known and name not in reported:
            needed = name not in (GENERATION_CONFIG, ARGUMENTS)
            yield report([absent(folder, name)], severity="error" if needed else "warning")


def _check_json(case: Case, name: str) -> Effects:
    content, damage = read_json(case.checkpoint.folder.files[name])
    if damage is None:
        return
    holds_nothing = name == CONFIG and (damage.kind == "lfs-pointer" or damage.form == "empty")
    if content is not None:
        fix = lossless(
            "save it as plain UTF-8", "the file shows its encoding, and no content is lost"
        )
        fixed = case.draft.with_files({name: content})
    elif holds_nothing and (saved := _config_of_its_run(case)):
        fix = lossless(f"take the config of {saved[0]}", "that is a save of the same run")
        fixed = replace(case.draft, config=saved[1])
    elif holds_nothing and case.reference:
        fix = lossless(
            f"take the config of {case.reference.name}",
            "the file holds no settings",
            "if training changed a field that affects no shape, the --against model's config lacks "
            "that change",
        )
        fixed = replace(case.draft)
    else:
        yield report([damage])
        return
    yield INVALID_JSON.found(f"{damage.message}.", fix, fixed=fixed, about_files=[name])


def _config_of_its_run(case: Case) -> tuple[str, Config] | None:
    """It outranks MODEL's, as training may have changed a field that has no shape."""
    folder = case.checkpoint.folder
    saves = saves_of_its_run(folder)
    found = {each.name: json_object(each.files.get(CONFIG)) for each in saves}
    configs = [(name, config) for name, config in found.items() if is_model_config(config)]
    # Saves that disagree are of several runs in one folder.
    return configs[-1] if configs and all(c == configs[0][1] for _, c in configs) else None
