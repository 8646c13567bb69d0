"""Faults that load cleanly, at random places. `compare --run` must find the place and the cause."""

import copy
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import torch

import ckptdiff
from trials.architectures import ARCHITECTURES
from trials.runner import Record, quietly

LEAST_FOUND = 0.95
# What the cause must name, and the modules at which the first divergence may lie.
Truth = tuple[list[str], list[str]]
Fault = Callable[[Any, Random], Truth | None]


def _pick(model: Any, random: Random, fits: Callable[[torch.Tensor], bool]) -> tuple[str, Any]:
    return random.choice([(n, p) for n, p in model.named_parameters() if fits(p)] or [("", None)])


def _truth(model: Any, *tensors: Any) -> Truth:
    """A tied tensor has several names."""
    every = model.named_parameters(remove_duplicate=False)
    names = [name for name, p in every if any(p is tensor for tensor in tensors)]
    return names, [name.rpartition(".")[0] for name in names]


def _in_place(fits: Callable[[Any], bool], change: Callable[[Any, Random], Any]) -> Fault:
    def fault(model: Any, random: Random) -> Truth | None:
        name, tensor = _pick(model, random, fits)
        if not name:
            return None
        tensor.data = change(tensor.data, random).contiguous()
        return _truth(model, tensor)

    return fault


def _tensors_swapped(model: Any, random: Random) -> Truth | None:
    _, one = _pick(model, random, lambda p: p.dim() > 1)
    name, other = _pick(model, random, lambda p: p.shape == one.shape and p is not one)
    if not name:
        return None
    one.data, other.data = other.data, one.data
    return _truth(model, one, other)


def _layers_swapped(model: Any, random: Random) -> Truth | None:
    def shapes(layer: Any) -> list[Any]:
        return [(name, p.shape) for name, p in layer.named_parameters()]

    lists = [m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) > 1]
    layers = random.sample(list(random.choice(lists)), 2) if lists else []
    if not layers or shapes(layers[0]) != shapes(layers[1]):
        return None
    for a, b in zip(*(layer.parameters() for layer in layers), strict=True):
        a.data, b.data = b.data, a.data
    return _truth(model, *(p for layer in layers for p in layer.parameters()))


def _field_changed(model: Any, random: Random) -> Truth | None:
    config, choices = model.config, []
    for field, value in config.to_dict().items():
        if re.search("(_act|activation(_function)?)$", field) and value in (
            "gelu",
            "silu",
            "gelu_new",
        ):
            choices.append((field, "relu", "act|mlp|intermediate|layers?\\.\\d+$|transform|ffn"))
        elif re.search("eps(ilon)?$", field) and isinstance(value, float):
            choices.append((field, 0.01, "norm|ln_"))
        elif re.fullmatch("n_heads?|(encoder|decoder)_attention_heads", field):
            choices.append((field, 2 * value, "att"))
        elif field == "rope_parameters" and value and "rope_theta" in value:
            choices.append((field, value | {"rope_theta": 50.0}, "rotary"))
    if not choices:
        return None
    field, value, where = random.choice(choices)
    setattr(config, field, value)
    return [field], [n for n, _ in model.named_modules() if re.search(where, n, re.IGNORECASE)]


def _trained(model: Any, random: Random) -> Truth:
    optimizer = torch.optim.AdamW(model.train().parameters(), random.choice([1e-5, 1e-4, 1e-3]))
    for step in range(4):
        model(**model.trial_batch(4, seed=step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [], []


def _cast(model: Any, random: Random) -> Truth:
    model.to(random.choice([torch.bfloat16, torch.float16]))
    if random.random() < 0.5:
        model.float()
    return [], []


FAULTS: dict[str, Fault] = {
    "transposed": _in_place(lambda p: p.dim() == 2 and len(p) == p.shape[1], lambda t, _: t.T),
    "permuted": _in_place(lambda p: p.dim() > 1, lambda t, _: t[torch.randperm(len(t))]),
    "scaled": _in_place(lambda p: p.dim() > 1, lambda t, r: t * r.choice([0.5, 1.1, 2, 8])),
    "tensors swapped": _tensors_swapped,
    "layers swapped": _layers_swapped,
    "field changed": _field_changed,
    "no fault: trained": _trained,
    "no fault: cast": _cast,
}


def _output(folder: Path, like: Any, batch: dict[str, Any]) -> torch.Tensor:
    with torch.no_grad():
        return type(like).from_pretrained(folder, dtype=torch.float32)(**batch).logits


def run_fault(seed: int, number: int) -> Record:
    random = Random(f"fault {seed} {number}")
    kind = list(FAULTS)[number % len(FAULTS)]
    with quietly(), tempfile.TemporaryDirectory() as scratch:
        truth = None
        while truth is None:
            name = random.choice(list(ARCHITECTURES))
            sound = replace(ARCHITECTURES[name], base_class=None).base()
            model = copy.deepcopy(sound)
            model.trial_batch = ARCHITECTURES[name].batch
            torch.manual_seed(random.getrandbits(32))
            truth = FAULTS[kind](model, random)
        rounded = bool(truth[0]) and random.random() < 0.3  # so that noise lies over the fault
        a, b, control = (Path(scratch, side) for side in "abc")
        sound.save_pretrained(a)
        model.save_pretrained(control)
        (model.bfloat16() if rounded else model).save_pretrained(b)
        batch = model.trial_batch(2, seed=0)
        before, after = (_output(folder, sound, batch) for folder in (a, control))
        changes = bool((before - after).norm() > 1e-3 * before.norm())
        result = ckptdiff.compare(a, b, run=True)
    if (behaviour := result.behaviour) is None:
        raise RuntimeError(f"{name}: {result.skipped}")
    first = behaviour.first_divergence
    if truth[0]:
        named = first and first.fault and any(word in first.cause for word in truth[0])
        right = bool(named and first.module in truth[1] and not behaviour.same)
    else:
        right = not any(c.fault for c in behaviour.causes) and (
            behaviour.same or "cast" not in kind
        )
    facts = {"number": number, "kind": kind, "architecture": name, "rounded": rounded}
    said = first and f"{first.module}: {first.cause}"
    return facts | {
        "counts": changes or not truth[0],
        "right": right,
        "truth": truth[0][:2],
        "said": said,
    }


def summary(records: list[Record]) -> tuple[str, bool]:
    """The text, and whether enough were found and none was made up."""
    counted = [record for record in records if record["counts"]]
    lines = [
        f"MISSED  {r['number']} {r['kind']} on {r['architecture']}: {r['truth']}; said {r['said']}"
        for r in counted
        if not r["right"]
    ]
    for kind in FAULTS:
        group = [record["right"] for record in counted if record["kind"] == kind]
        lines.append(f"{kind}: {sum(group)} of {len(group)} right")
    faults = [record["right"] for record in counted if record["truth"]]
    false_causes = sum(not record["right"] for record in counted if not record["truth"])
    lines.append(
        f"{sum(faults)} of {len(faults)} faults that change the output were placed and named; "
        f"{false_causes} false causes"
    )
    return "\n".join(lines), sum(faults) >= LEAST_FOUND * len(faults) and not false_causes
