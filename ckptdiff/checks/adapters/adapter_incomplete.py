from __future__ import annotations

import re

from ckptdiff.adapters.adapter import layers_of, whole_tensors
from ckptdiff.backends import TransformersBackend
from ckptdiff.comparison.pairing import pair
from ckptdiff.core.names import brief, count, parent
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis import Case, Effects, Rule, Skipped, advice, undecided
from ckptdiff.diagnosis.base_weights import frozen_weights, original_weights
from ckptdiff.diagnosis.needs import AN_ADAPTER, needs
from ckptdiff.loaders.adapters import in_adapter_file
from ckptdiff.stats.difference import equal_after_a_cast

INCOMPLETE = Rule(
    "adapter-incomplete",
    "warning",
    "The adapter and its base together are not the model that was trained.",
    "PEFT saves only its own layers and `modules_to_save`. A head that the base lacks is then "
    "random on every load, which is an error. Weights that were unfrozen by hand go "
    "back to the base's. Those weights show only where the whole model was saved too, and the base "
    "is on this machine. That is an error only in a repair that would leave them behind.",
    "None for a head that was never saved. From a whole save, `--part base` writes the weights "
    "around the adapter, which then serve as its base.",
)
BATCH_NORM = Rule(
    "adapter-batch-norm",
    "warning",
    "The base has BatchNorm layers whose running statistics are not in the adapter.",
    "They change in training mode even while their parameters are frozen, and a reload has the "
    "base's. Nothing is lost if those layers were kept in eval mode.",
    "None. Train with those layers in `modules_to_save`, or save the merged model.",
)

_WITH_A_HEAD = re.compile(r"Reward|Critic|ValueHead|Classifier")
_READS_POOLER = re.compile(r"Classification|MultipleChoice")


@needs(AN_ADAPTER)
def check(case: Case) -> Effects:
    if frozen := frozen_weights(case):
        yield from _changed(case, frozen)
    else:
        yield from _in_neither(case)
        yield from _statistics(case)


def _changed(case: Case, frozen: dict[str, Tensor]) -> Effects:
    original = None if case.options.reads_once else original_weights(case)
    if original is None:
        reason = "verify does that, with a local copy of the base model as --against"
        yield Skipped("whether the weights around the adapter are the base model's", reason)
        return
    kept = whole_tensors(case.draft.tensors)
    floats = {name: t for name, t in frozen.items() if t.dtype.kind == "float"}
    pairing = pair(floats, original.tensors, case.adapter.base.backend)
    blueprint = case.adapter.backend().blueprint
    changed = [n for n, (_, t) in pairing.pairs.items() if _differs(floats[n], t)]
    # A tied copy has no partner, and nor has a quantizer's scale.
    changed += [n for n in pairing.only_a if n.endswith(".weight") and n not in blueprint.tie_of]
    changed = [name for name in changed if name not in kept]
    adapted = set(map(parent, changed)) <= layers_of(case.draft.tensors).keys()
    # PiSSA and its kin take their start out of the base, and do so again on loading.
    if not changed or (adapted and isinstance(case.adapter.settings.get("init_lora_weights"), str)):
        return
    extracted = not in_adapter_file(case.draft.source)
    step = "write them out with repair --part base, and give that folder as --against"
    fix = advice(step if "base" in case.checkpoint.parts else "resume, and save the merged model")
    if adapted and "base" in case.checkpoint.parts:
        merged = "repair with --part base, which is the whole model without the adapter"
        fix = undecided({"merge_adapter() was called before the save": merged, "not": step})
    yield INCOMPLETE.found(
        f"The weights saved around the adapter are not those of {case.adapter.base.name} in "
        f"{brief(changed)}, so the adapter alone is not the trained model.",
        fix,
        tensors=changed,
        severity="error" if extracted and case.options.repairing else "warning",
        blocks_repair=extracted,
    )


def _differs(saved: Tensor, original: Tensor) -> bool:
    packed = saved.shape[1:] != original.shape[1:] or original.dtype.kind != "float"
    return not (packed or equal_after_a_cast(original, saved))


def _in_neither(case: Case) -> Effects:
    base = case.adapter.base
    model = case.adapter.backend()
    usual = TransformersBackend(base.config, case.options.environment)
    class_name = model.blueprint.class_name
    if class_name == usual.blueprint.class_name:
        yield from _head_of_a_wrapper(case, class_name)
        return
    # A published model often stores more than the class that it names, such as a pooler.
    stored = base.weights(values=False)
    shapes = {n: t.shape for n, t in stored.tensors.items()} if stored else usual.blueprint.shapes
    load = model.load({name: ("float32", tuple(shape)) for name, shape in shapes.items()})
    kept = whole_tensors(case.draft.tensors)
    asked_for = case.adapter.settings.get("modules_to_save") or ()  # their loss has its own finding
    random = [
        name
        for name in load.missing
        if name in model.blueprint.parameters and name not in kept
        if not any(f".{module}." in f".{name}" for module in asked_for)
        if "pooler" not in name or (stored and _READS_POOLER.search(class_name))
    ]
    if random and (stored or base.config.get("architectures")):
        cause, remedy = "", "list those layers in modules_to_save"
        if not case.adapter.settings.get("task_type"):
            cause = " PEFT did not save them, as its config has no task_type."
            remedy = f"give the PEFT config its task_type, such as SEQ_CLS, or {remedy}"
        yield INCOMPLETE.found(
            f"The weights of {brief(set(map(parent, random)))} in {class_name} are in neither the "
            f"adapter nor {base.name}. Loading makes new random ones, which are not those that "
            f"the adapter was trained with.{cause}",
            advice(
                f"train again, and {remedy}. Merging later does not help: only a model that was "
                "merged in the training process itself has the right weights"
            ),
            tensors=random,
            # A base's config may name another class than its weights are of.
            severity="error" if stored else "warning",
        )


def _head_of_a_wrapper(case: Case, class_name: str) -> Effects:
    """A trainer's own class cannot be built, but its name tells of a head."""
    mapping = case.adapter.settings.get("auto_mapping")
    made_on = str(mapping.get("base_model_class")) if isinstance(mapping, dict) else ""
    if (
        _WITH_A_HEAD.search(made_on)
        and made_on != class_name
        and not whole_tensors(case.draft.tensors)
    ):
        yield INCOMPLETE.found(
            f"It was made on {made_on}, and holds no head. The base is a {class_name}, so unless "
            "that head was saved elsewhere, it is random on every load.",
            advice("train again with the head in modules_to_save"),
            severity="warning",
        )


def _statistics(case: Case) -> Effects:
    """BatchNorm learns these in training mode, whether or not its parameters are frozen."""
    shapes = case.adapter.backend().blueprint.shapes
    kept = whole_tensors(case.draft.tensors)
    layers = (parent(name) for name in shapes if name.endswith(".num_batches_tracked"))
    if lost := [name for layer in layers if (name := f"{layer}.running_mean") not in kept]:
        yield BATCH_NORM.found(
            f"The base has {count(len(lost), 'BatchNorm layer')} whose running statistics change "
            f"in training and are not in the adapter: {brief(lost, 2)}. A reload has the base's, "
            "and gives other outputs than the model did before it was saved.",
            undecided(
                {
                    "those layers were kept in eval mode": "nothing needs to be done",
                    "not": "train again with them in modules_to_save, or save the merged model",
                }
            ),
            tensors=lost,
        )
