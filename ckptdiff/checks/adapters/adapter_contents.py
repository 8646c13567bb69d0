from __future__ import annotations

from ckptdiff.adapters.adapter import layers_of, mistyped_fields, whole_tensors
from ckptdiff.adapters.fit import Fit, fit_of
from ckptdiff.adapters.options import lost_features
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.names import brief, count, listing, parent
from ckptdiff.core.tensors import crop
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Known, Rule, advice, lossless
from ckptdiff.diagnosis.adapter_rewrite import rewritten
from ckptdiff.diagnosis.base_weights import original_weights
from ckptdiff.diagnosis.config_fix import shown
from ckptdiff.diagnosis.damage import report
from ckptdiff.diagnosis.needs import AN_ADAPTER, needs
from ckptdiff.diagnosis.shared_rules import UNEXPORTED
from ckptdiff.loaders.adapters import PREFIX, adapter_names, in_adapter_file
from ckptdiff.loaders.side_files import ADAPTER_CONFIG, read_json
from ckptdiff.stats.difference import equal_after_a_cast

CONFIG = Rule(
    "adapter-config",
    "error",
    "adapter_config.json is absent, or disables or contradicts the tensors.",
    "PEFT's own load refuses the config, drops stored tensors, or expects them in another rank. "
    "With `lora_alpha` 0 the adapter has no effect. A config that contradicts the tensors may be "
    "another run's, so its alpha cannot be trusted either.",
    "repair takes the config from another checkpoint of the same run. Otherwise the weights cannot "
    "show alpha, and a guess would rescale the fine-tune: give it with `--set lora_alpha=VALUE`, "
    "and a plain LoRA's or DoRA's config is written from the tensors.",
)


@needs(AN_ADAPTER)
def check(case: Case) -> Effects:
    path = case.adapter_config_path
    on_disk, damage = read_json(case.checkpoint.folder.find(path))
    if on_disk is None and damage:
        yield Known(settled=case.draft.tensors)
        if path != ADAPTER_CONFIG:  # the folder's own has been reported
            yield report([damage])
        return
    given = case.options.config_edits
    if not isinstance(given.get("lora_alpha", 1), (int, float)):
        raise CkptdiffError("lora_alpha must be a number")
    if not on_disk and given.get("peft_type", "LORA") == "LORA":
        yield from _absent(case)
        return
    yield from _slips(case)
    config = case.adapter.settings
    if fault := _unusable(case, config):
        yield fault
        return
    if config.get("lora_alpha") == 0 and not config.get("alpha_pattern"):
        yield CONFIG.found(
            "lora_alpha is 0, so the adapter is multiplied by zero and has no effect.",
            advice(
                "look up the alpha that it was trained with, and repair with --set lora_alpha=VALUE"
            ),
        )
    yield from _frozen_head(case, config)
    yield from _contradictions(case, config, on_disk or {})


def _absent(case: Case) -> Effects:
    needed = in_adapter_file(case.draft.source) and case.checkpoint.owns_folder
    asked = "lora_alpha" in case.options.config_edits
    if needed or asked:
        fix, config = rewritten(case, None)
        yield (UNEXPORTED if config and asked else CONFIG).found(
            f"There is no {ADAPTER_CONFIG}, and PEFT cannot load the adapter without one."
            + (
                " The tensors cannot show use_rslora, alpha_pattern or a PiSSA start; --set any "
                "that was used."
                if (config and asked)
                else ""
            ),
            fix,
            fixed=case.with_adapter_config(config) if config else None,
            blocks_repair=asked,
        )


def _slips(case: Case) -> Effects:
    """Values that PEFT cannot have trained with, and that can mean only one thing."""
    for field in ("peft_type", "task_type"):
        config = case.adapter.settings
        if isinstance(value := config.get(field), str) and value != value.upper():
            message = f"PEFT refuses the {field} {value}; it knows only names in capitals."
            witness = "only the capitals differ"
            yield _corrected(case, message, witness, {field: value.upper()})
    config, layers = case.adapter.settings, layers_of(case.draft.tensors)
    word = config.get("target_modules")
    if isinstance(word, str) and layers and all(module.endswith(f".{word}") for module in layers):
        message = f"target_modules is a string, which PEFT matches against whole names: {word}."
        witness = "as a list it names every stored module, and as a string none"
        yield _corrected(case, message, witness, {"target_modules": [word]})


def _corrected(case: Case, message: str, witness: str, edits: Config) -> Diagnosis:
    fix = lossless(f"correct {' and '.join(edits)} in {ADAPTER_CONFIG}", witness)
    fixed = case.with_adapter_config(case.adapter.settings | edits)
    return CONFIG.found(message, fix, fixed=fixed, edits=edits)


def _unusable(case: Case, config: Config) -> Diagnosis | None:
    """Faults that are plain without PEFT, and that its own errors would not name."""
    tensors = case.draft.tensors
    if not isinstance(config.get("peft_type"), str):
        message = f"{ADAPTER_CONFIG} has no peft_type, and PEFT cannot load the adapter without it."
        remedy = "if it is a LoRA, repair with --set peft_type=LORA"
    elif config["peft_type"] == "LORA" and (mistyped := mistyped_fields(config)):
        message = f"{ADAPTER_CONFIG} holds the wrong kind of value in {listing(mistyped)}."
        remedy = "correct it with repair --set FIELD=VALUE"
    elif config.get("enable_lora") and any(
        layer.b and len(tensors[layer.b].shape) == 3 for layer in layers_of(tensors).values()
    ):
        message = (
            "The adapter is in the enable_lora (merged linear) format of PEFT's first releases: "
            "lora_A stacks one block for each enabled part of a fused layer, and lora_B is a "
            "grouped convolution. Today's PEFT stops with size mismatches, whatever r is."
        )
        remedy = "load it with the PEFT release that wrote it, and merge it into its base there"
    else:
        return None
    return CONFIG.found(message, advice(remedy), settles=tensors, blocks_repair=True)


def _contradictions(case: Case, config: Config, on_disk: Config) -> Effects:
    given = case.options.config_edits
    fit = fit_of(case.adapter, config)
    message = _contradiction(case, config, fit)
    if not message and given and "lora_alpha" not in given and "lora_alpha" in on_disk:
        # Setting the rank makes another run's config load, and leaves it that run's alpha.
        before = fit_of(case.adapter, config | {f: on_disk[f] for f in given if f in on_disk})
        if before.contradicted and not before.load.refusal:
            message = f"Without --set, {ADAPTER_CONFIG} contradicts the tensors."
    # Absent tensors may as well be lost, so the config is doubted only if the user doubts it.
    surplus = not message and "lora_alpha" in given and fit.load.missing and not fit.wrong_base
    if not (message or surplus):
        return
    fix, new = rewritten(case, fit)
    if surplus and not new:
        return
    yield CONFIG.found(
        message or f"{ADAPTER_CONFIG} asks for more than was trained.",
        fix,
        tensors=[*fit.load.unexpected, *fit.load.mismatched],
        fixed=case.with_adapter_config(new) if new else None,
        blocks_repair=True,
        edits={field: value for field, value in (new or {}).items() if config.get(field) != value},
    )


def _contradiction(case: Case, config: Config, fit: Fit) -> str:
    load = fit.load
    if not fit.contradicted:
        if fit.wrong_base or not (tie := _one_end_of_a_tie(case, config, fit)):
            return ""
        return (
            f"The adapter holds its own {parent(tie[0])}, which modules_to_save does not name, so "
            f"PEFT also loads it over the tied {parent(tie[1])}."
        )
    if load.refusal:
        return f"PEFT refuses {ADAPTER_CONFIG}: {load.refusal.rstrip('.')}."
    lost = lost_features(config, load.unexpected)
    sentences = [
        f"The adapter was trained with {feature.name}, but {ADAPTER_CONFIG} has "
        + (
            f"{feature.field}: {shown(config[feature.field])}."
            if feature.field in config
            else f"no {feature.field}."
        )
        for feature in lost
    ]
    if load.mismatched:
        sentences += _other_rank(case, config, fit)
        name, (found, expected) = next(iter(load.mismatched.items()))
        sentences.append(
            f"PEFT stops at {count(len(load.mismatched), 'tensor')} whose shape contradicts "
            f"{ADAPTER_CONFIG}: {name.removeprefix(PREFIX)} is {found}, and the config makes it "
            f"{expected}."
        )
    if load.unexpected:
        dropped = brief(name.removeprefix(PREFIX) for name in load.unexpected)
        sentences.append(
            f"PEFT drops {dropped}, and what they learned is lost."
            if lost
            else f"The adapter holds {dropped}, which {ADAPTER_CONFIG} does not ask for. PEFT "
            "drops them, and what they learned is lost."
        )
    return " ".join(sentences)


def _other_rank(case: Case, config: Config, fit: Fit) -> list[str]:
    ranks = sorted(
        {
            case.draft.tensors[layer.a].shape[0]
            for module, layer in layers_of(case.draft.tensors).items()
            if layer.a and layer.a in fit.load.mismatched and ".experts" not in module
        }
    )
    if not ranks or config.get("peft_type") != "LORA" or config.get("rank_pattern"):
        return []
    trained = f"rank {listing(list(map(str, ranks)))}"
    if len(fit.load.mismatched) < 2 * len(layers_of(case.draft.tensors)):
        trained += " in some layers (rank_pattern)"
    stated = f"r: {shown(config['r'])}" if "r" in config else "no r"
    return [f"The adapter was trained with {trained}, but {ADAPTER_CONFIG} has {stated}."]


def _one_end_of_a_tie(case: Case, config: Config, fit: Fit) -> tuple[str, str] | None:
    """The stored end and the other. PEFT saves both, or else a `modules_to_save` copy."""
    if config.get("modules_to_save") or not fit.blueprint:
        return None
    whole = whole_tensors(case.draft.tensors)
    for group in fit.blueprint.tied:
        if len(group) == 2 and group[0] in fit.blueprint.embeddings:
            table, head = group
            if table not in whole and whole.get(head) == PREFIX + head:
                return head, table
    return None


def _frozen_head(case: Case, config: Config) -> Effects:
    """Asked for the trained tensors alone, FSDP also saves the second name of a frozen tie."""
    stored = case.draft.source.tensors
    tie = adapter_names(stored) and _one_end_of_a_tie(case, config, fit_of(case.adapter, config))
    if tie and not any(".modules_to_save." in name for name in stored):
        head, table = tie
        same = _equals_the_base(case, tie)
        if same is False:  # it was untied and trained, so the embedding must not take its values
            return
        adapted = parent(table) in layers_of(case.draft.tensors)
        name = f"{PREFIX}{parent(table)}{'.base_layer' if adapted else ''}.weight"
        summary = f"store it as {table} too"
        fix = lossless(summary, "it has the base model's values")
        if not same:
            caveat = (
                f"if {head} was untied and then trained, the embedding must not have its values; "
                "a local base model as --against would show it"
            )
            fix = lossless(summary, "a trained copy would be named modules_to_save", caveat)
        yield UNEXPORTED.found(
            f"The frozen {head} is stored, without the {table} that it is tied to.",
            fix,
            fixed=case.draft.with_tensors({name: case.draft.tensors[PREFIX + head]}),
        )


def _equals_the_base(case: Case, tie: tuple[str, str]) -> bool | None:
    """Whether the stored head has the base's values in the rows that both have; None if unknown."""
    base, name = original_weights(case), PREFIX + tie[0]
    theirs = next((base.tensors[n] for n in tie if n in base.tensors), None) if base else None
    if theirs is None or theirs.dtype.kind != "float" or not case.values.readable(name):
        return None
    ours = case.draft.tensors[name]
    if ours.shape[1:] != theirs.shape[1:]:
        return None
    ours, theirs = (crop(tensor, min(ours.shape, theirs.shape)) for tensor in (ours, theirs))
    return equal_after_a_cast(ours, theirs)
