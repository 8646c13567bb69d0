from __future__ import annotations

from ckptdiff.core.names import brief, count, listing, pattern
from ckptdiff.diagnosis import Case, Effects, Rule, advice

CONSTANT = Rule(
    "constant-weights",
    "error",
    "A weight matrix is all zeros, or all one value.",
    "It was never filled, or was overwritten. Vectors, buffers, small tables and matrices that the "
    "model's own initialiser makes constant are not reported. Without a config to confirm that, it "
    "is a warning.",
    "None. If the layer was zeroed on purpose, pass `--ignore constant-weights`.",
    loses_values=True,
)

_LEAST_TABLE_ROWS = 8  # token-type tables of one or two zero rows are common, and harmless


def check(case: Case) -> Effects:
    tensors = case.draft.tensors
    constant = {
        name: scan.constant
        for name, scan in case.values.scans().items()
        if scan.constant is not None
        and sum(size > 1 for size in tensors[name].shape) > 1
        and name not in case.known.values_explained
    }
    if not constant:
        return
    confirmed = case.has_model and case.by_transformers  # which tells how it is initialised
    names = (
        _learned_matrices(case, list(constant)) if confirmed else _plausible(case, list(constant))
    )
    if names:
        values = listing([f"{value:g}" for value in sorted({constant[name] for name in names})])
        yield CONSTANT.found(
            f"Every value is {values} in {count(len(names), 'matrix', 'matrices')}: "
            f"{brief(names)}. Training does not leave a matrix like that; it was never filled, or "
            f"was overwritten.",
            advice("use another copy of the checkpoint"),
            tensors=names,
            severity="error" if confirmed else "warning",
        )


def _plausible(case: Case, names: list[str]) -> list[str]:
    return [
        name
        for name in names
        if name.endswith(".weight")
        and "lora" not in name
        and case.draft.tensors[name].shape[0] >= _LEAST_TABLE_ROWS
    ]


def _learned_matrices(case: Case, names: list[str]) -> list[str]:
    view, blueprint = case.view, case.blueprint
    layers, tables = set(blueprint.matrices), set(blueprint.embeddings)
    places = {
        name: place
        for name in names
        if name not in view.unpacked.pieces
        and ((place := view.load.model_name(name)) in layers or ".experts." in place)
        and place in blueprint.shapes
        and "bias" not in place
        and not (place in tables and blueprint.shapes[place][0] < _LEAST_TABLE_ROWS)
    }
    # The layers of a stack are initialised alike, so one of each kind answers for all.
    examples = {pattern(place): place for place in places.values()}
    by_design = (
        set(map(pattern, view.model.initially_constant(examples.values()))) if places else set()
    )
    return [name for name, place in places.items() if pattern(place) not in by_design]
