from __future__ import annotations

from ckptdiff.backends import Unavailable
from ckptdiff.core.config_edits import flat_fields, leaf
from ckptdiff.core.names import brief, flag
from ckptdiff.diagnosis import Case, Draft, Effects, Rule, advice, lossless, undecided
from ckptdiff.diagnosis.config_fix import config_fix
from ckptdiff.diagnosis.corroboration import (
    confirmed_by,
    other_configs,
    run_configs,
    save_proves_smaller_model,
    save_proves_tensors_lost,
)
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs
from ckptdiff.diagnosis.optimizers import optimizer_was_made_for
from ckptdiff.diagnosis.trained import TrainingEvidence, are_related
from ckptdiff.diagnosis.view import View
from ckptdiff.stats import equal_values

DIFFER = Rule(
    "tied-weights-differ",
    "error",
    "The config ties two matrices, but they are stored with different values.",
    "They were trained apart, typically as PEFT's `modules_to_save`; or an average or a merge "
    "updated one name and left the other stale. transformers 4, a resume and inference servers "
    "keep one and lose the other; transformers 5 keeps both with a warning.",
    "repair unties them in the config and keeps both, if the values, the optimizer or the run's "
    "other checkpoints show that they were trained apart, and the flag has no other effect, as it "
    "has on T5's output scale. Otherwise choose with `--set` or `--drop`.",
)
NO_HEAD = Rule(
    "untied-head-missing",
    "error",
    "The config says that the output head is not tied, but none is stored.",
    "from_pretrained initialises the head at random, and the model talks nonsense.",
    "repair ties the head if the optimizer, the index, another checkpoint of the run or another "
    "section of the config shows that it was tied; MODEL counts only if the config does not say. "
    "Otherwise that could hide a lost head, and is left to `--set tie_word_embeddings=true`.",
    loses_values=True,
)
OMITTED = Rule(
    "tied-copy-omitted",
    "note",
    "A tied tensor is stored under only one of its names.",
    "This is how safetensors checkpoints are saved. Only a strict load_state_dict minds.",
    "None is needed.",
)

FIELD = "tie_word_embeddings"


@needs(TRANSFORMERS)
def check(case: Case) -> Effects:
    yield from _lost_head(case)
    yield from _different_values(case)
    view = case.view
    stored = [group for group in case.blueprint.tied if any(name in view.found for name in group)]
    if omitted := [name for group in stored for name in group if name not in view.found]:
        yield OMITTED.found(
            f"Tied to another weight, and so not stored again: {brief(omitted)}.", tensors=omitted
        )


def _tie_fields(case: Case, value: bool) -> dict[str, bool]:
    return {FIELD: value} | {
        f: value for f in flat_fields(case.draft.config or {}) if leaf(f) == FIELD
    }


def _has_other_effects(case: Case, draft: Draft) -> bool:
    before, after = case.blueprint, case.view_of(draft).blueprint
    changed = {leaf(f) for f, value in after.fields.items() if before.fields.get(f) != value}
    # Before transformers 5 the T5 family scaled its output whenever the head was tied.
    t5_family = any(name.endswith("relative_attention_bias.weight") for name in before.shapes)
    return bool(changed - {FIELD}) or (t5_family and "shared.weight" in before.shapes)


def _lost_head(case: Case) -> Effects:
    missing = set(case.missing)
    if not missing or not case.view.found or len(missing) > len(case.view.found):
        return
    edits = _tie_fields(case, True)
    fixed = case.draft.with_config(edits)
    try:
        if missing.isdisjoint(case.view_of(fixed).blueprint.tie_of):
            return
        heads = missing - set(case.view_of(fixed).load.missing)
    except Unavailable:
        return
    if not heads or case.view_of(fixed).load.mismatched.keys() - case.view.load.mismatched.keys():
        return
    tied = case.view_of(fixed)
    if case.options.config_edits.get(FIELD) is False and heads <= {*case.blueprint.embeddings}:
        # BART's flag also parts the embeddings of its encoder and decoder, which were one.
        yield NO_HEAD.found(
            f"Untied, the model also needs {brief(heads)}.",
            lossless("store the shared embedding under those names too", "you untied the head"),
            tensors=heads,
            fixed=_with_copies(case.draft, tied, heads),
        )
        return
    message = (
        f"{brief(heads)} is not stored, and {case.config_name} does not tie it to the embedding. "
        "from_pretrained initialises it at random."
    )
    lost = save_proves_tensors_lost(case, fixed)
    if not lost and (witness := _shows_tie(case, fixed)) and not _has_other_effects(case, fixed):
        fix, fixed = config_fix(case, edits, witness, casts_doubt=True)
        yield NO_HEAD.found(message, fix, tensors=heads, fixed=fixed)
    elif not (case.stored_as_base_model and case.checkpoint.config):
        possibilities = {
            "it was trained tied": f"repair with --set {FIELD}=true",
            "not": "the head is lost",
        }
        fix = (
            advice("it had a head of its own; use another copy")
            if lost
            else undecided(possibilities)
        )
        yield NO_HEAD.found(message, fix, tensors=heads, settles=heads)


def _shows_tie(case: Case, tied: Draft) -> str | None:
    stated = {f: v for f, v in flat_fields(case.draft.config or {}).items() if leaf(f) == FIELD}
    if section := next((field for field, value in stated.items() if value), None):
        return f"{section} says that it is tied"
    # Untying is an ordinary step of fine-tuning, so MODEL speaks only where the config is silent.
    configs = run_configs(case) if stated and not case.foreign_config else other_configs(case)
    return save_proves_smaller_model(case, tied) or confirmed_by(case, configs, {FIELD: True})


def _trained_apart(case: Case, untied: Draft, owner: str, copies: list[str]) -> str | None:
    """The evidence that the copies are no earlier or later state of one tied matrix."""
    tensors = case.draft.tensors
    if not any(are_related(case, tensors[owner], tensors[name]) for name in copies):
        return "their values are unrelated, so they never were one matrix"
    if optimizer_was_made_for(case, case.view_of(untied).blueprint):
        return "the optimizer has each as a parameter of its own"
    evidence = TrainingEvidence(case, tensors)
    # Code that goes over named_parameters() updates the owner, so only a copy can be left behind.
    if evidence.equals_base(owner):
        return f"{owner} equals that of {evidence.base_name}, while the other has moved"
    return confirmed_by(case, run_configs(case), {FIELD: False})


def _different_values(case: Case) -> Effects:
    view, tensors = case.view, case.draft.tensors
    # transformers 5 forces T5's flag on, and then goes by the values.
    if (case.draft.config or {}).get(FIELD) is False:
        return
    for group in case.blueprint.tied:
        names = [s for n in group if n not in case.known.settled and (s := view.plain_tensor(n))]
        names = [s for s in names if view.load.model_name(s) not in view.load.mismatched]
        if len(names) < 2 or not all(map(case.values.readable, names)):
            continue
        apart = [
            name
            for name in names[1:]
            if not equal_values(tensors[names[0]], tensors[name], rounded=True)
        ]
        if not apart:
            continue
        message = f"The config ties {brief(apart)} to {names[0]}, but their values differ."
        fixed = case.draft.with_config(_tie_fields(case, False))
        untied = case.view_of(fixed)
        if all(view.load.model_name(name) in untied.blueprint.tie_of for name in apart):
            if "scale_decoder_outputs" not in case.blueprint.fields:
                remedy = advice("the model cannot untie them; decide which values are right")
                yield DIFFER.found(
                    message,
                    remedy,
                    tensors=[names[0], *apart],
                    severity="error" if case.options.environment.has_transformers_4 else "warning",
                )
            continue
        message += " transformers 4, a resume and inference servers would discard one of them."
        # BART's flag also parts its encoder and decoder embeddings, which the optimizer has as one.
        parts_more = len(untied.blueprint.parameters) > len(case.blueprint.parameters) + len(apart)
        if parts_more and "optimizer" in case.checkpoint.parts and case.checkpoint.keeps_layout:
            remedy = advice(
                "repair the weights file alone; untied, the model would not fit this optimizer"
            )
            yield DIFFER.found(message, remedy, tensors=[names[0], *apart])
            continue
        if _has_other_effects(case, fixed):
            remedy = advice(f"if it was trained untied, repair with --set {FIELD}=false")
            yield DIFFER.found(message, remedy, tensors=[names[0], *apart])
            continue
        if not (witness := _trained_apart(case, fixed, names[0], apart)):
            stale = " ".join(flag("--drop", f"^{name}") for name in apart)
            choices = {
                "they were trained apart": f"repair with --set {FIELD}=false",
                f"the model was tied, and {brief(apart)} is a stale copy, as after averaging over "
                "named_parameters()": f"repair with {stale}",
            }
            yield DIFFER.found(
                message, undecided(choices), tensors=[names[0], *apart], blocks_repair=True
            )
            continue
        fix, fixed = config_fix(case, _tie_fields(case, False), witness, casts_doubt=True)
        # Untying also parts the copies that were left out, so they must be stored now.
        fixed = _with_copies(fixed, view, set(untied.load.missing) - set(view.load.missing))
        yield DIFFER.found(message, fix, tensors=[names[0], *apart], fixed=fixed)
        return


def _with_copies(draft: Draft, tied: View, names: set[str]) -> Draft:
    """Stores under each of `names` the first stored tensor that it is tied to in `tied`."""
    owners = {
        name: next(filter(None, map(tied.plain_tensor, tied.blueprint.tie_of.get(name, ()))), None)
        for name in names
    }
    return draft.with_tensors({n: draft.tensors[owner] for n, owner in owners.items() if owner})
