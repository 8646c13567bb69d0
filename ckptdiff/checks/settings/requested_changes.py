from __future__ import annotations

from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.names import brief, count
from ckptdiff.core.renames import renamed_by, selected_by
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Rule, lossless
from ckptdiff.diagnosis.config_fix import shown

REQUESTED = Rule(
    "requested-change",
    "note",
    "A change that you asked for with `--set`, `--rename` or `--drop`.",
    "It is made before any other check, so the rest of the report shows whether it was right.",
    "repair writes it to the output.",
)


def check(case: Case) -> Effects:
    for field, value in case.options.config_edits.items():
        unknown = case.has_model and not {field} & {*case.blueprint.fields, "id2label", "label2id"}
        if case.is_adapter:
            fixed = case.with_adapter_config(case.adapter.settings | {field: value})
        elif case.draft.config is not None:
            fixed = case.draft.with_config({field: value})
        else:
            raise CkptdiffError("--set needs a config to change; give one with --against")
        yield REQUESTED.found(
            f"{field} is taken to be {shown(value)}."
            + (" The config had no such field." if unknown else ""),
            lossless(
                f"set {field} to {shown(value)} in the config",
                "you asked for it",
                edits_config=True,
            ),
            fixed=fixed,
        )
    asked = case.options.renames
    if rules := {old: new for old, new in asked.items() if new is not None}:
        yield _rename(case, rules)
    if selectors := [old for old, new in asked.items() if new is None]:
        yield _drop(case, selectors)


def _drop(case: Case, selectors: list[str]) -> Diagnosis:
    names = selected_by(selectors, case.draft.tensors)
    if len(names) == len(case.draft.tensors):
        raise CkptdiffError("--drop would leave no tensor")
    return REQUESTED.found(
        f"{count(len(names), 'tensor')} dropped: {brief(names)}.",
        lossless(f"drop {', '.join(selectors)}", "you asked for it"),
        tensors=names,
        fixed=case.draft.without_tensors(names),
    )


def _rename(case: Case, rules: dict[str, str]) -> Diagnosis:
    new_names = renamed_by(rules, case.draft.tensors)
    free = case.draft.free_renames(new_names)
    if taken := [new for old, new in new_names.items() if old != new and old not in free]:
        raise CkptdiffError(f"--rename would put two tensors under the name {taken[0]}")
    changes = ", ".join(f"{old} to {new or 'nothing'}" for old, new in rules.items())
    return REQUESTED.found(
        f"{count(len(free), 'tensor')} renamed: {changes}.",
        lossless(f"rename {changes}", "you asked for it"),
        tensors=free,
        fixed=case.draft.renamed(free),
    )
