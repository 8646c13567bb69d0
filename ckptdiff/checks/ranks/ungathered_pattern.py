"""Absent tensors that fall along the lines on which FSDP wraps a model.

It runs after every rule that could explain them by a name or by the config.
"""

from __future__ import annotations

import re
from dataclasses import replace

from ckptdiff.core.names import brief, count, indices, parent
from ckptdiff.diagnosis import Case, Effects, advice
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs
from ckptdiff.diagnosis.shared_rules import MISSING

_NORM = re.compile(r"norm|(^|[._])ln($|[._\d])", re.IGNORECASE)


@needs(TRANSFORMERS)
def check(case: Case) -> Effects:
    missing, blueprint = case.missing, case.blueprint
    if not missing or case.unexpected or case.mismatched or case.view.load.unconvertible:
        return
    parameters = set(blueprint.parameters)
    absent = parameters.intersection(missing)
    layers = {name for name in parameters if indices(name)}
    norms = {
        name
        for name in parameters
        if len(blueprint.shapes[name]) == 1
        if name in blueprint.layer_norms or _NORM.search(parent(name))
    }
    patterns = {
        "all of the model's layer norms, and nothing else": norms,
        "everything outside the repeated layers": parameters - layers,
        "the layer norms and everything outside the repeated layers": norms | parameters - layers,
        "everything inside the repeated layers": layers,
    }
    which = next((text for text, names in patterns.items() if names == absent), None)
    if which is None or len(set(map(parent, absent))) < 2 or absent == parameters:
        return
    if case.foreign_config and _fits_its_own_config(case):
        return
    yield MISSING.found(
        f"The checkpoint lacks {count(len(missing), 'tensor')}: {brief(missing)}. from_pretrained "
        f"initialises that at random, and only warns. They are {which}. If it was trained with "
        "FSDP, the likely reason is a save without a gathered state dict, which leaves out what "
        "some of FSDP's units hold; the files do not show how it was trained.",
        advice(
            "look for a sharded save where it was trained; from now on, give save_pretrained "
            "state_dict=accelerator.get_state_dict(model)"
        ),
        tensors=missing,
        settles=missing,
        likely_cause="ungathered-save",
    )


def _fits_its_own_config(case: Case) -> bool:
    view = case.try_view(replace(case.draft, config=case.checkpoint.config))
    return view is not None and not view.load.missing
