from __future__ import annotations

from ckptdiff.adapters.adapter import layers_of, modules_of
from ckptdiff.adapters.fit import Fit, fit_of
from ckptdiff.adapters.options import features_of, skipped_layers, targeting_flag
from ckptdiff.backends import Blueprint, TransformersBackend
from ckptdiff.core.findings import Severity
from ckptdiff.core.names import brief, count, parent, pattern
from ckptdiff.diagnosis import Case, Effects, Known, Rule, Skipped, advice, lossy
from ckptdiff.diagnosis.needs import AN_ADAPTER, needs
from ckptdiff.diagnosis.rule import undecided
from ckptdiff.diagnosis.shared_rules import UNCHECKED
from ckptdiff.diagnosis.tokens import quoted
from ckptdiff.loaders.adapters import PREFIX, in_base
from ckptdiff.loaders.side_files import ADAPTER_CONFIG
from ckptdiff.model import Model
from ckptdiff.stats import equal_values

MISFIT = Rule(
    "adapter-base-mismatch",
    "error",
    "The adapter does not fit its base model.",
    "The base is `--against`, else the one that adapter_config.json names. By PEFT's own load, it "
    "lacks the adapted modules, has them in other sizes, or has targeted modules for which nothing "
    "is stored. Another size of the vocabulary counts unless the adapter's tokenizer or its "
    "training run accounts for it.",
    "None: the adapter is as it was trained, and cutting it would lose that. The finding says how "
    "to prepare the base.",
)
SETUP = Rule(
    "adapter-base-setup",
    "warning",
    "The adapter is sound, but its base must be set up as in training before PEFT loads it.",
    "Training added tokens, gave a new head its number of labels, or used another class than the "
    "base names. It is a note where the usual way of loading does that anyway.",
    "None is needed. The finding says how to load the base; `--merge-adapter` does it for you.",
    may_be_trained_so=True,
)
TEXT_CLASS = Rule(
    "adapter-for-text-class",
    "warning",
    "A LoRA was trained on a vision-language model's text class, and has that class's names.",
    "AutoModelForCausalLM builds only the language model. A server such as vLLM builds the whole "
    "one, whose layers lie under `language_model`, so the adapter has no effect there.",
    "repair renames the keys with the `--rename` that the finding gives.",
    may_be_trained_so=True,
)
UNUSED = Rule(
    "adapter-unused-targets",
    "warning",
    "The config targets a whole tower of the base for which the adapter holds nothing.",
    "A LoRA that was trained on the language model alone leaves a vision tower as it is. PEFT "
    "starts those layers at zero, so they change nothing, unless they were trained and then lost.",
    "None is needed if that tower was not trained.",
)


@needs(AN_ADAPTER)
def check(case: Case) -> Effects:
    config = case.adapter.settings
    fit = fit_of(case.adapter, config)
    if fit.unasked:
        yield Skipped("how PEFT loads the adapter", fit.unasked)
    if not (fit.base and fit.blueprint):
        yield UNCHECKED.found(f"The adapter was not checked against a base: {fit.unasked}.")
    else:
        location = fit.base.name if case.reference or case.model.adapter_base else None
        yield Known(base=(fit.blueprint.class_name, location, fit.judged_by))
        if fit.unasked and case.options.environment.version("peft") and "peft_type" in config:
            yield UNCHECKED.found(f"PEFT's own load of the adapter was not tried: {fit.unasked}.")
        yield from _resized(case, fit, fit.base, fit.blueprint)
        yield from _wrong_base(case, fit, fit.base.name, fit.blueprint)
        if not (fit.wrong_base or case.options.model_class):
            yield from _other_class(case, fit.base, fit.blueprint)
    if not fit.wrong_base:
        yield from _unstored(case, fit)


def _resized(case: Case, fit: Fit, base: Model, blueprint: Blueprint) -> Effects:
    # The run's own script builds the base that way, so its checkpoints resume.
    in_a_run = case.training.writer == "trainer" and case.reference is None
    in_a_run |= not case.options.must_fit
    for field, size in fit.sizes.items():
        usual = blueprint.fields[field]
        severity: Severity
        if field == "num_labels":
            how = f"load the base with num_labels={size}"
            new_head = base.config.get("architectures") != [blueprint.class_name]
            severity = "note" if in_a_run or new_head else "error"
        else:
            how = f"call resize_token_embeddings({size}) on the base before loading the adapter"
            tokens = case.side_files.vocabulary.size if case.side_files.vocabulary else 0
            accounted_for = 0 < tokens <= size and (tokens > usual or size < usual)
            severity = "warning" if in_a_run or accounted_for else "error"
        vocabulary = None if field == "num_labels" else case.side_files.vocabulary
        added = quoted(vocabulary.tokens_from(usual, size).values()) if vocabulary else ""
        effect = (
            f"To use it, {how}."
            if severity == "note"
            else "Loading it onto the base as it is fails with a size mismatch in "
            f"{brief(map(in_base, fit.resized[field]))}."
        )
        yield (MISFIT if severity == "error" else SETUP).found(
            f"The adapter was trained with {field} {size:,}{f', to add {added}' if added else ''}, "
            f"but {base.name} has {usual:,}. {effect}",
            advice(how),
            tensors=fit.resized[field],
            severity=severity,
            edits={field: size},
            merge_sets_up=severity == "warning"
            and case.adapter.settings.get("peft_type") == "LORA",
        )


def _wrong_base(case: Case, fit: Fit, base: str, blueprint: Blueprint) -> Effects:
    if fit.homeless:
        absent = {parent(in_base(name).partition(".lora_")[0] + ".") for name in fit.homeless}
        effect = "stops with an error" if fit.load.refusal else "skips those tensors"
        yield MISFIT.found(
            f"{base} ({blueprint.class_name}) has no {brief(absent)}. PEFT {effect}.",
            advice("use the base, and the transformers release, that the adapter was trained with"),
            tensors=fit.homeless,
        )
    if fit.misshapen:
        found, expected = fit.load.mismatched[name := fit.misshapen[0]]
        yield MISFIT.found(
            f"{count(len(fit.misshapen), 'tensor')} need other sizes on {base}: "
            f"{name.removeprefix(PREFIX)} is {expected} there, and {found} in the adapter.",
            advice("use the base that the adapter was trained on"),
            tensors=fit.misshapen,
        )
    tensors = case.draft.tensors
    for group in fit.load.shared:
        first, *others = group
        readable = all(name in tensors and case.values.readable(name) for name in group)
        if readable and not all(equal_values(tensors[first], tensors[n], True) for n in others):
            yield MISFIT.found(
                f"{brief(map(in_base, group))} differ in the adapter, but on {base} PEFT loads "
                "them into one tensor, and the last one wins.",
                undecided(
                    {
                        "the base was untied for training": "load it with "
                        "tie_word_embeddings=False",
                        "they were modules_to_save": "use the config that says so",
                    }
                ),
                tensors=group,
            )


def _other_class(case: Case, base: Model, blueprint: Blueprint) -> Effects:
    usual = TransformersBackend(base.config, case.options.environment).blueprint
    if usual.class_name == blueprint.class_name:
        return
    layers = [m for m in layers_of(case.draft.tensors) if f"{m}.weight" in blueprint.shapes]
    if layers and not any(f"{module}.weight" in usual.shapes for module in layers):
        if rule := _into_the_language_model(layers, usual):
            yield TEXT_CLASS.found(
                f"The adapter's names fit the text class, {blueprint.class_name}, and not "
                f"{usual.class_name}, which {base.name} names. A server builds that whole model, "
                "finds no layer for any key, and answers as the base does.",
                lossy(
                    "rename the keys for the whole model, after which it no longer fits the text "
                    "class",
                    "--rename",
                    rule,
                ),
            )
            return
        yield SETUP.found(
            f"The adapter was made on {blueprint.class_name}, and must be loaded onto that class. "
            f"On {usual.class_name}, which {base.name} names, PEFT loads none of it.",
            advice(f"load the base as {blueprint.class_name}"),
            severity="warning" if case.reference else "note",
        )


def _into_the_language_model(layers: list[str], whole: Blueprint) -> str | None:
    """The rule for --rename under which every layer has its place in a vision-language model."""
    old = layers[0].partition(".")[0]
    for new in (f"{old}.language_model", f"language_model.{old}"):
        if all(f"{new}{module.removeprefix(old)}.weight" in whole.shapes for module in layers):
            return f"^{PREFIX}{old}={PREFIX}{new}"
    return None


def _unstored(case: Case, fit: Fit) -> Effects:
    tensors, missing = case.draft.tensors, fit.load.missing
    modules = modules_of(missing, fit.blueprint) if fit.blueprint else {}
    layers = layers_of(tensors)
    if fit.contradicted:  # what a wrong config asks for proves nothing, unless it is a gap
        gaps = {*skipped_layers(tensors, fit.blueprint), *layers}
        missing = [name for name in missing if modules.get(name, "") in gaps]
    if not missing:
        return
    effect = "stops with an error" if fit.load.stops else "leaves them at their initial values"
    possibilities = {"tensors were lost": "use another checkpoint of the run"}
    whole_layers = all(".lora_" in n and modules.get(n) not in (None, *layers) for n in missing)
    if whole_layers and layers:
        possibilities["the base has more layers than the one it was trained on"] = "use that one"
        possibilities["the config is another run's"] = (
            f"repair with {targeting_flag(tensors, fit.blueprint)} --set lora_alpha=VALUE"
        )
    # A LoRA that was trained on one tower of a model leaves the others as they are.
    towers = {pattern(module).partition("*")[0] for module in layers}
    untouched = whole_layers and all(
        "*" in (kind := pattern(in_base(name))) and kind.partition("*")[0] not in towers
        for name in missing
    )
    switched_on = [f for f in features_of(missing) if f.is_switch and f not in features_of(tensors)]
    for feature in switched_on:
        possibilities[f"it was trained without {feature.name}"] = (
            f"repair with --set {feature.field}=false"
        )
    causes = "".join(
        f"{ADAPTER_CONFIG} has {f.field}: true, but the adapter has no tensors of {f.name}. "
        for f in switched_on
    )
    yield (UNUSED if untouched else MISFIT).found(
        f"{causes}The config asks for {brief(name.removeprefix(PREFIX) for name in missing)}, "
        f"for which the adapter holds nothing. PEFT {effect}.",
        undecided(possibilities) if len(possibilities) > 1 else advice(*possibilities.values()),
        tensors=missing,
    )
