"""Which trials a seed stands for. A scene depends on its number, not on what else is run."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from random import Random

from trials.saves import WORKFLOWS

TRIALS_PER_SCENE = 2  # without --against, and with it
_ACCIDENTS_BY_ROUND = (0, 1, 2, 1, 2, 1)


@dataclass(frozen=True)
class Plan:
    seed: int
    number: int
    workflow: str
    architecture: str
    accidents: int


def missing_packages() -> list[str]:
    return sorted({w.needs for w in WORKFLOWS.values() if w.needs and not find_spec(w.needs)})


def _every_plan(seed: int) -> Iterator[Plan]:
    """Goes round all the saves, so that six rounds try each one healthy."""
    saves = [(name, model) for name, w in WORKFLOWS.items() for model in w.architectures]
    Random(seed).shuffle(saves)
    for number in itertools.count():
        turn, place = divmod(number, len(saves))
        accidents = _ACCIDENTS_BY_ROUND[(turn + place) % len(_ACCIDENTS_BY_ROUND)]
        yield Plan(seed, number, *saves[place], accidents)


def plans(seed: int, count: int, only: Sequence[str] = ()) -> list[Plan]:
    """`only` holds numbers of scenes, or names of workflows and architectures."""
    if only and all(word.isdecimal() for word in only):
        numbers = set(map(int, only))
        chosen = itertools.islice(_every_plan(seed), max(numbers) + 1)
        return [plan for plan in chosen if plan.number in numbers]
    missing = missing_packages()
    saves = {
        (name, model)
        for name, workflow in WORKFLOWS.items()
        for model in workflow.architectures
        if workflow.needs not in missing
        if not only or {name, name.partition("/")[0], model}.intersection(only)
    }
    if not saves:
        return []
    chosen = (plan for plan in _every_plan(seed) if (plan.workflow, plan.architecture) in saves)
    return list(itertools.islice(chosen, -(-count // TRIALS_PER_SCENE)))
