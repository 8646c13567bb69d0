"""Whether what was in a file reached the model, and stayed there until its first use."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from ckptdiff.backends import TransformersBackend, Unavailable
from ckptdiff.checks.files.unsaved_layers import unsaved_layers
from ckptdiff.checks.names.leftover_misfits import UNEXPECTED
from ckptdiff.checks.names.wrapper_prefix import WRAPPER
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.findings import Finding
from ckptdiff.core.names import OLD_BUFFER, SPARE_MODULE, brief, count, listing, parent, pattern
from ckptdiff.core.tensors import Shape
from ckptdiff.diagnosis import Options, advice
from ckptdiff.diagnosis.shared_rules import IN_TRAINING_MODE, MISSING
from ckptdiff.explainer.own_module import findings_by_shapes
from ckptdiff.model import open_reference
from ckptdiff.watching.events import Event, shown
from ckptdiff.watching.rules import INCOMPLETE, OVERRIDE, OVERWRITTEN

_OF_AN_ADAPTER = ("lora_", "ia3_", "prompt_encoder", "trainable_tokens")


@dataclass
class Load:
    """One load, and what became of the model."""

    event: Event
    use: Event | None = None
    was_trained: bool = False

    @property
    def source(self) -> str:
        return shown(self.event["path"])

    @property
    def missing(self) -> list[str]:
        names = (self.use or self.event)["missing"]
        names = [name for name in names if name in self.event["missing"] and not _is_spare(name)]
        stored = self.event.get("stored") or ()
        # An adapter's file is not meant to hold its base, or another adapter.
        kinds = {tuple(n.split(".")[-3:-1]) for n in stored if any(w in n for w in _OF_AN_ADAPTER)}
        own = [name for name in names if tuple(name.split(".")[-3:-1]) in kinds]
        if kinds and self.unexpected:
            return own or [n for n in names if any(word in n for word in _OF_AN_ADAPTER)] or names
        return own if kinds else names

    @property
    def unexpected(self) -> list[str]:
        return [name for name in (self.use or self.event)["unexpected"] if not _is_spare(name)]

    @property
    def taken(self) -> list[str]:
        if (stored := self.event.get("stored")) or self.event.get("inner"):
            return [name for name in stored or () if name not in self.event["unexpected"]]
        return [name for name in self.event["shapes"] if name not in self.event["missing"]]

    def is_head(self, names: list[str], among: list[str]) -> bool:
        """Whether these lie outside the body; in a module of the user's own, in its last part."""
        body = f"{self.event.get('body')}."
        if any(name.startswith(body) for name in among):
            return not any(name.startswith(body) for name in names)
        last = among[-1].partition(".")[0]
        tail = [name for name in among if name.partition(".")[0] == last]
        tail = (
            tail
            if 2 * len(tail) <= len(among)
            else [n for n in among if parent(n) == parent(among[-1])]
        )
        return set(names) <= set(tail) and len(tail) < len(among)


def _is_spare(name: str) -> bool:
    return bool(OLD_BUFFER.search(name) or SPARE_MODULE.search(name))


def at_first_use(load: Load, options: Options) -> Iterator[Finding]:
    """What is a fault whether or not the model is trained afterwards."""
    missing, unexpected = load.missing, load.unexpected
    if missing and (inner := load.event.get("inner")):
        yield INCOMPLETE.found(
            f"load_state_dict was given a dict that holds the weights under {inner[0]!r}, so it "
            f"loaded nothing: {brief(missing, 2)} keep their initial values.",
            advice(f"load checkpoint[{inner[0]!r}] instead"),
            tensors=missing,
            severity="error",
        ).finding
    elif missing and unexpected and not _is_a_new_head(load):
        yield from _misnamed(load, options)
    elif any(word in name for name in unexpected for word in _OF_AN_ADAPTER):
        yield INCOMPLETE.found(
            f"{load.event['call']} dropped the adapter in {load.source}: {brief(unexpected, 2)}.",
            advice("load it with PeftModel.from_pretrained, or wrap the model before this load"),
            tensors=unexpected,
            severity="error",
        ).finding
    if ignored := load.event.get("ignored"):
        stated = listing([f"{name} {value}" for name, value in ignored.items()])
        yield INCOMPLETE.found(
            f"The config of {load.source} has {stated} only as transformers 5 spells it. This "
            "process has 4.x, which uses its defaults, so the model computes something else.",
            advice("upgrade transformers, or repair it with --python set to this environment"),
            severity="error",
        ).finding
    if tied := load.event.get("tied"):
        yield OVERWRITTEN.found(
            f"{load.source} has values of its own for {brief(tied)}, but its config ties the "
            "embedding and the head, so the load replaced them.",
            advice("if they were trained apart, set tie_word_embeddings to false in config.json"),
            tensors=tied,
        ).finding
    elif changed := load.event.get("overwritten"):
        yield OVERWRITTEN.found(
            f"{load.source} is sound, but {load.event['model_class']} initialises "
            f"{brief(changed)} again after from_pretrained has read them: the training is lost.",
            advice(
                "in _init_weights, use torch.nn.init's functions, and do not write through .data"
            ),
            tensors=changed,
        ).finding
    elif load.use and load.use.get("changed") and not _is_a_reset_head(load):
        yield _overwritten(load)


def at_the_end(load: Load, options: Options) -> Iterator[Finding]:
    """What is normal if the model was trained afterwards."""
    missing, unexpected = load.missing, load.unexpected
    if missing and (not unexpected or _is_a_new_head(load)):
        is_meant = load.was_trained or not load.use or set(missing) <= set(load.event["frozen"])
        cause = _overriding(load.event, options) if load.event.get("reshaped") else ""
        effect = "is new" if is_meant else "stays random, and is never trained"
        yield INCOMPLETE.found(
            f"Nothing in {load.source} fits {brief(missing)}, so that part {effect}."
            + (f" The call gives {cause}." if cause else ""),
            None
            if is_meant
            else advice(
                "load the fine-tuned model, with the class and sizes that it was saved with"
            ),
            tensors=missing,
            severity="note" if is_meant else "warning",
        ).finding
    body, stored = f"{load.event.get('body')}.", load.event.get("stored") or {}

    def kind(name: str) -> tuple[str, Shape]:
        return pattern(name.removeprefix(body)), tuple(stored.get(name, ()))

    kept = set(map(kind, load.taken))
    layers = [name for name in unexpected if kind(name) in kept]
    if layers and not (missing or load.was_trained) and load.use:
        yield INCOMPLETE.found(
            f"The model has fewer layers than {load.source}: {brief(layers, 2)} were dropped.",
            advice("build the model with as many layers as it was trained with"),
            tensors=layers,
        ).finding
    if load.use and not load.was_trained:
        if load.use.get("changed") and _is_a_reset_head(load):
            yield _overwritten(load)
        yield from unsaved_layers(load.use.get("unregistered", ()), load.source)
        if random := load.use.get("random_layers"):
            found = IN_TRAINING_MODE.found(
                f"The model from {load.source} is run in training mode, and never trained. "
                f"Its results then vary from call to call, through {listing(random, 2)}.",
                advice("call model.eval() after the load"),
                where=load.use["where"],
            )
            yield found.finding


def _is_a_new_head(load: Load) -> bool:
    """Unless the file has the very same layer under another name."""
    missing, shapes, stored = load.missing, load.event["shapes"], load.event.get("stored") or {}
    if not load.taken or (stored and _shapes(missing, shapes) == _shapes(load.unexpected, stored)):
        return False
    return load.is_head(missing, list(shapes)) or not _shapes(missing, shapes) & _shapes(
        load.unexpected, _stored(load)
    )


def _is_a_reset_head(load: Load) -> bool:
    return bool(load.use) and load.is_head((load.use or {})["changed"], (load.use or {})["loaded"])


def _shapes(names: list[str], shapes: dict[str, list[int]]) -> Counter[Shape]:
    """Of the matrices: a bias fits too much."""
    return Counter(tuple(shapes[name]) for name in names if len(shapes.get(name, ())) > 1)


def _stored(load: Load) -> dict[str, list[int]]:
    """from_pretrained gives no shape for a stranger. It gets that of a name that ends alike."""
    if stored := load.event.get("stored"):
        return dict(stored)
    shapes, stored = load.event["shapes"], {name: load.event["shapes"][name] for name in load.taken}
    by_end = {tuple(name.split(".")[-3:]): shapes[name] for name in load.missing}
    by_end |= {tuple(name.split(".")[-2:]): shapes[name] for name in load.missing}
    for name in load.unexpected:
        ends = (tuple(name.split(".")[cut:]) for cut in (-3, -2))
        stored[name] = next((by_end[end] for end in ends if end in by_end), [])
    return stored


def _misnamed(load: Load, options: Options) -> Iterator[Finding]:
    taken, missing, unexpected = load.taken, load.missing, load.unexpected
    stored, shapes = _stored(load), load.event["shapes"]
    sides = (
        {name: known[name] for name in known if name in chosen}
        for known, chosen in ((stored, {*taken, *unexpected}), (shapes, {*taken, *missing}))
    )
    cause = cause_of(next(sides), next(sides), options)
    share = f"{len(taken):,} of the" if taken else "none of the"
    said = (
        f"{load.event['call']} took {share} {count(len(taken) + len(unexpected), 'tensor')} in "
        f"{load.source} without an error, so {brief(missing, 2)} keep their initial values."
    )
    fix = fix_for_names(unexpected, missing)
    if cause:
        yield replace(cause, severity="error", message=f"{said} {cause.message}", fix=advice(fix))
    else:
        yield INCOMPLETE.found(
            f"{said} The file has {brief(unexpected, 2)} instead.",
            advice(fix),
            tensors=missing,
            severity="warning" if taken else "error",
        ).finding


def cause_of(
    stored: dict[str, list[int]],
    model: dict[str, list[int]],
    options: Options,
    strict: bool = False,
) -> Finding | None:
    """By the rules of verify, which are given the names and shapes that the load saw."""
    if prefix := _prefix(list(model), list(stored)):
        message = f"The model's names begin with {prefix!r}, unlike the file's: it is wrapped."
        return WRAPPER.found(message).finding
    theirs, ours = ({name: tuple(s) for name, s in each.items()} for each in (stored, model))
    found = findings_by_shapes(theirs, ours, options, strict)
    symptoms = (MISSING.name, UNEXPECTED.name)
    return next((f for f in found if f.severity == "error" and f.rule not in symptoms), None)


def _prefix(longer: list[str], shorter: list[str]) -> str:
    """The one that leads from most of the shorter names to longer ones."""
    plain = set(shorter)
    cuts = ((name, place + 1) for name in longer for place, sign in enumerate(name) if sign == ".")
    votes = Counter(name[:cut] for name, cut in cuts if name[cut:] in plain and name not in plain)
    return next((p for p, n in votes.most_common(1) if 2 * n > min(len(longer), len(shorter))), "")


def fix_for_names(stored: list[str], model: list[str]) -> str:
    if prefix := _prefix(stored, model):
        return f"load {{k.removeprefix({prefix!r}): v for k, v in state.items()}} instead"
    if prefix := _prefix(model, stored):
        return f"load before the model is wrapped, or into the module at {prefix.rstrip('.')!r}"
    return "build the model as it was saved, or rename the keys; and load with strict=True"


def _overwritten(load: Load) -> Finding:
    assert load.use
    changed = load.use["changed"]
    return OVERWRITTEN.found(
        f"{brief(changed)} were loaded from {load.source}, but have other values when the model is "
        f"first used, at {load.use['where']}: they were initialised again after the load.",
        advice("move the initialising code above this load"),
        tensors=changed,
    ).finding


def reset_while_running(load: Load, event: Event) -> Finding:
    return OVERWRITTEN.found(
        f"{brief(event['changed'])} were loaded from {load.source}, but the first forward pass, at "
        f"{event['where']}, gives them other values, as a layer that initialises itself lazily "
        "does.",
        advice("run the model once before this load, or give those layers their input sizes"),
        tensors=event["changed"],
    ).finding


def replaced(load: Load, event: Event) -> Finding:
    return OVERWRITTEN.found(
        f"The {load.event['model_class']} that {load.source} was loaded into is thrown away. "
        f"The one that runs at {event['where']} was built again, and has random weights.",
        advice("build the model once, before this load"),
    ).finding


def _overriding(event: Event, options: Options) -> str:
    """The call's arguments that give the model other shapes than its config does."""
    with suppress(CkptdiffError, Unavailable):
        saved = TransformersBackend(
            open_reference(event["path"], options.environment).config, options.environment
        )
        fields = saved.blueprint.fields
        given = {name: v for name, v in event["overrides"].items() if fields.get(name, v) != v}
        return listing(
            [
                f"{name}={value}, where the saved config has {json.dumps(fields[name])}"
                for name, value in given.items()
                if saved.with_edits({name: value}).blueprint.shapes != saved.blueprint.shapes
            ]
        )
    return ""


def overridden(event: Event, options: Options) -> Finding | None:
    if not (event.get("overrides") and (cause := _overriding(event, options))):
        return None
    return OVERRIDE.found(
        f"{shown(event['path'])} is sound, but this call gives {cause}.",
        advice(
            "leave that argument out, and keep the tokenizer or the labels that were saved with "
            "it; to start a new head on purpose, add ignore_mismatched_sizes=True"
        ),
    ).finding
