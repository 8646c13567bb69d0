"""A config for an adapter whose own is absent or not to be trusted, if anything vouches for one."""

from __future__ import annotations

from ckptdiff.adapters.adapter import whole_tensors
from ckptdiff.adapters.fit import Fit, fit_of
from ckptdiff.adapters.options import (
    TARGETING,
    lost_features,
    set_flag,
    shown_options,
    skipped_layers,
    targeting_flag,
    unshown_options,
)
from ckptdiff.backends import Blueprint
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.files import Folder
from ckptdiff.core.findings import Fix
from ckptdiff.core.libraries import TRANSFORMERS, library_of
from ckptdiff.core.names import brief, listing
from ckptdiff.diagnosis.base_weights import frozen_caveat
from ckptdiff.diagnosis.case import Case
from ckptdiff.diagnosis.rule import advice, lossless, undecided
from ckptdiff.lineage.finder import other_saves
from ckptdiff.loaders.adapters import adapter_names
from ckptdiff.loaders.side_files import ADAPTER_CONFIG, TRAINER_STATE, json_object

Rewrite = tuple[Fix, Config | None]

_OWN_CONFIG = f"use the {ADAPTER_CONFIG} of the run that trained it"
_MOST_SIBLINGS = 4


def rewritten(case: Case, old: Fit | None) -> Rewrite:
    """`old` is how the present config fits; None if there is none."""
    return _from_the_run(case) or _from_the_tensors(case, old)


def _from_the_run(case: Case) -> Rewrite | None:
    folder = case.checkpoint.folder
    if case.options.config_edits:
        return None
    # A run that was resumed with another alpha keeps the earlier losses in its log.
    scales: dict[str, tuple[str, Config]] = {}
    for other in other_saves(folder)[:_MOST_SIBLINGS]:
        config = json_object(other.find(case.adapter_config_path))
        if config and _same_run(folder, other):
            fit = fit_of(case.adapter, config)
            if fit.load.fits and not fit.unasked:
                unshown = unshown_options(config, case.draft.tensors)
                flags = " ".join(set_flag(field, config.get(field)) for field in unshown)
                scales.setdefault(flags, (other.name, config))
    if len(scales) > 1:
        possibilities = {
            f"it was trained as {name} was": f"repair with {flags}"
            for flags, (name, _) in scales.items()
        }
        return undecided(possibilities), None
    for name, config in scales.values():
        witness = "it logged the same losses, and PEFT loads every tensor with its config"
        return lossless(f"take {ADAPTER_CONFIG} from {name}", witness), config
    return None


def _same_run(*folders: Folder) -> bool:
    """Runs can share an output folder, but not their losses."""
    logs = [json_object(each.files.get(TRAINER_STATE)).get("log_history") for each in folders]
    if not all(isinstance(log, list) for log in logs):
        return False
    pairs = list(zip(*logs, strict=False))
    # The first step's loss is the base model's, whatever the adapter's options.
    telling = any(
        isinstance(a, dict) and "loss" in a and a.get("step") not in (0, 1, 2) for a, _ in pairs
    )
    return telling and all(a == b for a, b in pairs)


def _tied_and_trained_in_place(case: Case, blueprint: Blueprint | None) -> list[str]:
    """As modules_to_save, such a tensor would be untied, and its twin would lose the training.

    Only a state dict's names tell: there, a copy has modules_to_save in its name.
    """
    stored = case.draft.source.tensors
    if not (blueprint and adapter_names(stored)):
        return []
    return [name for name in whole_tensors(stored) if name in blueprint.tie_of]


def _from_the_tensors(case: Case, old: Fit | None) -> Rewrite:
    tensors, given, present = case.draft.tensors, case.options.config_edits, case.adapter.settings
    before = old or fit_of(case.adapter, present)
    blueprint = before.blueprint
    shown = shown_options(tensors, blueprint, _tied_and_trained_in_place(case, blueprint))
    if shown is None:
        return advice(f"{_OWN_CONFIG}; only a plain LoRA's or DoRA's can be rebuilt"), None
    if present.get("peft_type", "LORA") != "LORA":
        present = {f: present[f] for f in ("base_model_name_or_path", "task_type") if f in present}
    # A saved module that the config names and the file lacks may be lost, and must stay in sight.
    if named := present.get("modules_to_save"):
        named = [named] if isinstance(named, str) else named
        more = shown["modules_to_save"] or ()
        shown["modules_to_save"] = named + [
            module for module in more if not any(f".{n}." in f".{module}." for n in named)
        ]
    base = {"base_model_name_or_path": case.reference.name if case.reference else None}
    config = base | present | shown | given
    says_class = config.get("task_type") or config.get("auto_mapping")
    of_transformers = before.base and library_of(before.base.config) is TRANSFORMERS
    if blueprint and of_transformers and not says_class:
        # PEFT records this where there is no task, and its Auto classes load nothing without it.
        mapping = {"base_model_class": blueprint.class_name, "parent_library": "transformers"}
        config["auto_mapping"] = mapping
    unknown = [field for field in unshown_options(present, tensors) if field not in given]
    asked = " ".join(f"--set {field}=VALUE" for field in unknown)

    vouched = "base" in case.checkpoint.parts or not given.keys().isdisjoint(TARGETING)
    if old and not (old.unasked or old.load.refusal or old.load.missing):
        vouched |= not any(".lora_A" in name for name in old.load.unexpected)
    if not vouched and (gaps := skipped_layers(tensors, blueprint)):
        possibilities = {
            f"the tensors of {brief(gaps)} were lost": "use another checkpoint of the run",
            "those were never adapted": f"repair with {targeting_flag(tensors, blueprint)} {asked}",
        }
        return undecided({history: step.strip() for history, step in possibilities.items()}), None
    if asked:
        step = f"repair with {asked}, and the rest is read from the tensors"
        if "use_rslora" not in unknown:
            step += "; add --set use_rslora=true if that was on"
        if old is None:
            return advice(step), None
        another = {"the config is another run's": f"{_OWN_CONFIG}, as its alpha may differ too"}
        if switched_off := _only_switched_off(case, present, old):
            return undecided(switched_off | another), None
        return undecided(another | {"you know what it was trained with": step}), None

    fit = fit_of(case.adapter, config)
    if fit.contradicted or fit.load.missing:
        remedy = (
            f"{_OWN_CONFIG}, or another checkpoint: PEFT would not load every tensor with a new one"
        )
        return advice(remedy), None
    witness = f"you gave {listing(list(given), 5)}, and the shapes show the rest"
    if fit.load.fits and not fit.unasked:
        witness += "; PEFT's own load agrees"
    summary = f"write {ADAPTER_CONFIG} from the tensors and the given alpha"
    return lossless(summary, witness, frozen_caveat(case)), config


def _only_switched_off(case: Case, config: Config, old: Fit) -> dict[str, str]:
    """The possibility that the config is right but for switches such as use_dora, if that fits."""
    lost = lost_features(config, old.load.unexpected)
    fields = [feature.field for feature in lost]
    restored = config | dict.fromkeys(fields, True)
    if not lost or not all(feature.is_switch for feature in lost):
        return {}
    if not fit_of(case.adapter, restored).load.fits:
        return {}
    needed = [*fields, *unshown_options(config, case.draft.tensors)]
    flags = " ".join(set_flag(field, restored.get(field, "VALUE")) for field in needed)
    return {f"only {listing(fields)} was lost": f"repair with {flags}"}
