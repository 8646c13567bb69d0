from __future__ import annotations

from dataclasses import replace

from ckptdiff.core.names import brief, count, flag, listing
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Rule, lossless, lossy, undecided
from ckptdiff.loaders.shards import INDEX, weight_map
from ckptdiff.loaders.side_files import read_json
from ckptdiff.loaders.weight_sets import LOAD_ORDER, is_foreign

WRONG = Rule(
    "index-wrong",
    "error",
    "The shard index is absent, or does not describe the shards.",
    "It is an error when from_pretrained would not find every shard. If only the names in it are "
    "wrong it is a warning: transformers 5 takes names from the shards, but 4.x and inference "
    "servers trust the index.",
    "repair rebuilds the index from the shards' own headers.",
)
STALE = Rule(
    "index-stale",
    "warning",
    "An index is left over from shards that are gone.",
    "Saving one file over shards removes them but not their index; so does a copy of a newer save "
    "that broke off before its shards. from_pretrained ignores the index; tools that look for one "
    "first do not.",
    "With `--weights FILE`, repair leaves the index out.",
)


def check(case: Case) -> Effects:
    yield from _check_index(case)
    folder = case.checkpoint.folder
    for name in LOAD_ORDER if case.checkpoint.owns_folder else ():
        other = name != case.draft.source.index_name and name not in case.draft.side_files
        if name.endswith(INDEX) and name in folder.files and other:
            shards = set(weight_map(read_json(folder.files[name])[0]).values())
            if not any(map(folder.find, shards)):
                yield _stale(case, name, len(shards))


def _stale(case: Case, name: str, shards: int) -> Diagnosis:
    message = (
        f"{name} lists {count(shards, 'shard')}, and none of them exists. from_pretrained ignores "
        "it, but other tools may not."
    )
    if case.options.weights:
        fix = lossless(f"leave out {name}", "you chose the weights")
        return STALE.found(message, fix, fixed=case.draft.with_files({name: None}))
    loaded = case.draft.source.main_file or "FILE"
    possibilities = {
        f"{loaded} is the newer save": f"repair with {flag('--weights', loaded)}",
        "the shards were": "fetch them",
    }
    return STALE.found(message, undecided(possibilities), about_files=[name])


def _of_another_save(name: str, listed: set[str], shards: list[str]) -> Diagnosis:
    return WRONG.found(
        f"{name} is from another save, such as the base model's: it lists "
        f"{count(len(listed), 'shard')}, and none of them exists. The folder holds a whole "
        f"series of {len(shards)} under other names, which from_pretrained does not look for.",
        lossy(
            "rebuild the index for these shards, unless the listed ones are the newer save",
            "--weights",
            shards[0],
        ),
        about_files=[name],
        blocks_repair=True,
    )


def _check_index(case: Case) -> Effects:
    part = case.draft.source
    name = part.index_name
    if name is None or part.damage:
        return
    listed = weight_map(part.index)
    if not case.options.weights and is_foreign(case.checkpoint.folder, set(listed.values())):
        yield _of_another_save(name, set(listed.values()), [file.path for file in part.files])
        return
    unlisted = sorted(set(part.file_of.values()) - set(listed.values()))
    wrong = [n for n in part.file_of.keys() | listed.keys() if part.file_of.get(n) != listed.get(n)]
    damage = read_json(case.checkpoint.folder.find(name))[1]
    moved = not case.options.weights and any(n in listed and n in part.file_of for n in wrong)
    fatal = True
    if damage:
        problem = damage.message
    elif part.index is None:
        problem = f"{name} is missing, so from_pretrained does not find the shards"
    elif unlisted:
        problem = f"{name} does not list {listing(unlisted)}, so from_pretrained does not read it"
    elif not isinstance(part.index.get("metadata"), dict):
        problem = f"{name} has no metadata section, which from_pretrained requires"
    elif wrong:
        fatal = False
        problem = (
            f"{name} disagrees with the shards about {count(len(wrong), 'tensor')}: "
            f"{brief(wrong)}. transformers 5 goes by the shards; 4.x and inference servers go by "
            f"the index"
        )
    else:
        return
    yield WRONG.found(
        f"{problem}.",
        lossless(
            "rebuild the index from the shards' headers",
            "the shards are one whole series",
            "the index is another save's, and the shards may be the older" if moved else None,
        ),
        tensors=() if fatal else wrong,
        severity="error" if fatal else "warning",
        fixed=replace(case.draft, new_index=True),
    )
