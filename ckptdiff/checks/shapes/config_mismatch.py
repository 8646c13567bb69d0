from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ckptdiff.backends import Solution, Unavailable
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.names import brief, count, flag, listing
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Rule, Skipped, advice, undecided
from ckptdiff.diagnosis.config_fix import as_corrections, as_flags, config_fix, shown
from ckptdiff.diagnosis.corroboration import (
    confirmed_by,
    other_configs,
    save_proves_smaller_model,
    save_proves_tensors_lost,
)
from ckptdiff.diagnosis.needs import A_CONFIG, needs
from ckptdiff.diagnosis.running import clearly_better, runnable
from ckptdiff.diagnosis.shared_rules import MISSING

MISMATCH = Rule(
    "config-mismatch",
    "error",
    "A config field disagrees with the weights.",
    "ckptdiff changes each field, rebuilds the model on the meta device and keeps the edits that "
    "fix mismatched shapes or missing and extra layers while breaking nothing. It needs no "
    "knowledge of the architecture. A field that changes no shape cannot be found this way.",
    "repair makes the edit when only one fits, or when `--against` or another checkpoint of the "
    "run has the values of one. Where several fit, as head count and head size can, it makes none: "
    "choose with `--set FIELD=VALUE`. Absent layers may be lost ones, so a count is lowered only "
    "if one of those, the optimizer or the index confirms it. Extra layers may be idle ones, so "
    "a count is raised only if their values, the optimizer or the run show that they were trained.",
)
OTHER = Rule(
    "other-model",
    "error",
    "The checkpoint belongs to another model than the config describes.",
    "Most names have no place in the model, or the model's width differs along with other sizes. "
    "Editing the config until the shapes fit would leave settings wrong that no shape shows.",
    "Verify against the config that the checkpoint was trained with.",
)

_MOST_PLAUSIBLE_EDITS = 3


@needs(A_CONFIG)
def check(case: Case) -> Effects:
    view = case.view
    misfits = [*case.mismatched, *case.missing, *case.unexpected]
    if not misfits or not case.draft.tensors:
        return
    strangers = 2 * len(case.unexpected) > len(view.unpacked.headers)
    if strangers and 2 * len(case.missing) > len(case.blueprint.shapes):
        why = f"{count(len(case.unexpected), 'stored name')} are not among its parameters"
        yield _other_model(case, misfits, why, edits={})
        return
    try:
        solution = _solve(case)
    except Unavailable as reason:
        yield Skipped("the search for a config edit", str(reason))
        solution = Solution([], [], [])
    explained = set(solution.explained)
    left = [name for name in case.mismatched if name not in explained]
    edits = solution.options[0] if solution.options else {}
    wide = bool(solution.widths) and (len(edits) > 1 or bool(left))
    if wide or len(edits) > _MOST_PLAUSIBLE_EDITS or 2 * len(left) > max(len(view.found), 8):
        sizes = listing([f"{field} {shown(value)}" for field, value in edits.items()], 6)
        why = f"its shapes suggest {sizes}" if edits else f"{len(left):,} shapes differ"
        yield _other_model(case, misfits, why, edits=edits)
    elif edits:
        yield from _mismatch(case, solution, [n for n in misfits if view.qualified(n) in explained])


def _solve(case: Case) -> Solution:
    view = case.view
    found: dict[str, list[int] | None] = dict(view.found)
    for name in case.unexpected:
        stored = view.plain_tensor(name)
        found[view.qualified(name)] = list(view.tensors[stored].shape) if stored else None
    for name in view.load.unconvertible:
        found[name] = None
    settled = {*case.known.settled, *view.load.mismatched.keys() - case.mismatched.keys()}
    if case.incomplete:  # an absent shard must not pass for a shorter model
        found |= dict.fromkeys(view.load.missing)
    return view.model.solve(found, sorted(set(case.missing) - set(found)), sorted(settled))


def _other_model(case: Case, misfits: list[str], reason: str, edits: Config) -> Diagnosis:
    own = case.checkpoint.config if case.foreign_config else None
    hint = f" Its own config.json says {own.get('model_type')}." if own else ""
    tops = Counter(name.partition(".")[0] for name in case.unexpected).most_common(2)
    if len(tops) == 2 and tops[1][1] >= 0.8 * len(case.blueprint.parameters):
        choices = " or ".join(flag("--rename", f"{top}=") for top, _ in tops)
        hint += f" It may hold two models; take one with {choices}."
    remote = "auto_map" in (case.draft.config or {})
    hint += " The config names remote code, which may be what it needs." if remote else ""
    return OTHER.found(
        f"The checkpoint is not the {case.blueprint.class_name} that {case.config_name} "
        f"describes: {reason}.{hint}",
        advice("verify it against the config that it was trained with"),
        tensors=case.view.stored_or_own(misfits),
        severity="warning" if remote else "error",
        settles=misfits,
        edits=edits,
    )


def _mismatch(case: Case, solution: Solution, explained: list[str]) -> Effects:
    options = _confirmed_elsewhere(case, solution.options) or solution.options
    options, by_running = _chosen_by_running(case, options)
    effects = [
        count(number, noun, plural)
        for names, noun, plural in (
            (case.mismatched, "mismatched shape", None),
            (case.missing, "missing tensor", None),
            (case.unexpected, "unexpected tensor", None),
        )
        if (number := len(set(names).intersection(explained)))
    ]
    everything = "all " if len(explained) > 2 and set(case.mismatched) <= set(explained) else ""
    stored = case.view.stored_or_own(explained)
    what = f"{everything}{listing(effects)} ({brief(stored, 2)})"
    if len(options) > 1:
        yield MISMATCH.found(
            f"Several config edits explain {what}, and the shapes cannot tell them apart: "
            f"{'; or '.join(as_corrections(case, edits) for edits in options)}.",
            advice(f"choose one: repair with {' or with '.join(map(as_flags, options))}"),
            tensors=stored,
            settles=explained,
            options=options,
        )
        return
    edits = options[0]
    resized = case.draft.with_config(edits)
    after = case.view_of(resized).load
    if len(after.mismatched) > len(set(case.view.load.mismatched) - set(explained)):
        return  # the added layers do not fit after all
    witness: str | None = by_running or confirmed_by(case, other_configs(case), edits)
    if unshown := _resting_on_absence(case, edits):
        as_it_is = {field: case.blueprint.fields.get(field) for field in unshown}
        witness = save_proves_smaller_model(case, resized) or witness
        if save_proves_tensors_lost(case, resized) or (
            not witness and confirmed_by(case, other_configs(case), as_it_is)
        ):
            return  # so they are lost, and reported as missing
        if not witness:
            yield _lost_or_miscounted(case, edits, explained)
            return
    # A new head with its own number of labels is what fine-tuning makes.
    fix, fixed = config_fix(
        case,
        edits,
        witness or "no other edit gives the stored shapes",
        casts_doubt=set(edits) not in ({"num_labels"}, {"num_classes"}),
    )
    message = f"{as_corrections(case, edits)}: that explains {what}."
    names = (case.draft.config or {}).get("id2label")
    kept = (fixed.config or {}).get("id2label")
    if isinstance(names, dict) and isinstance(kept, dict) and not names.items() <= kept.items():
        given = [str(name) for number, name in names.items() if name != f"LABEL_{number}"]
        if given:
            message += f" The label names ({listing(given)}) cannot be right, and are reset."
            caveat = "the classes lose their names; give the right ones with --set id2label=..."
            fix = replace(fix, caveat=fix.caveat or caveat)
    yield MISMATCH.found(message, fix, tensors=stored, fixed=fixed, edits=options[0])


def _confirmed_elsewhere(case: Case, options: list[Config]) -> list[Config]:
    """Those that a second config bears out, in the fields that they leave alone too."""
    fields = case.blueprint.fields
    at_issue = {field: fields.get(field) for edits in options for field in edits}
    return [edits for edits in options if confirmed_by(case, other_configs(case), at_issue | edits)]


def _chosen_by_running(case: Case, options: list[Config]) -> tuple[list[Config], str | None]:
    """Only among edits that keep every tensor: a model that lost a layer may still run well."""
    runner = case.options.runner
    if runner is None or len(options) < 2 or case.missing or case.unexpected:
        return options, None
    try:
        scores = [
            each.losses for each in runner.losses_under(runnable(case), [*map(dict, options)])
        ]
    except Unavailable:
        return options, None
    for edits, losses in zip(options, scores, strict=True):
        if losses and all(
            other is losses or clearly_better(case, losses, other) for other in scores
        ):
            return (
                [edits],
                f"its loss is {sum(losses) / len(losses):.2f}, and clearly higher otherwise",
            )
    return options, None


def _resting_on_absence(case: Case, edits: Config) -> list[str]:
    """The fields for which nothing speaks but that tensors are absent."""
    if not case.missing:
        return []
    whole = case.view_of(case.draft.with_config(edits)).load

    def only_absence(field: str) -> bool:
        others = {f: value for f, value in edits.items() if f != field}
        if (view := case.try_view(case.draft.with_config(others))) is None:
            return False
        more_absent = len(view.load.missing) > len(whole.missing)
        return more_absent and view.load.mismatched == whole.mismatched

    return list(filter(only_absence, edits))


def _lost_or_miscounted(case: Case, edits: Config, explained: list[str]) -> Diagnosis:
    absent = [name for name in case.missing if name in explained]
    return MISSING.found(
        f"The checkpoint lacks {count(len(absent), 'tensor')}: {brief(absent, 2)}. from_pretrained "
        f"initialises that at random. Either they were lost, or {as_corrections(case, edits)}; "
        "nothing here shows which.",
        undecided(
            {
                "the model never had them": f"repair with {as_flags(edits)}",
                "it did": "use another copy",
            }
        ),
        tensors=absent,
        settles=explained,
        # A copy would be given MODEL's config, and with it one of the two answers.
        blocks_repair=case.checkpoint.config is None,
        edits=edits,
    )
