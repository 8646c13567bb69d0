from __future__ import annotations

from ckptdiff.core.names import brief, count, listing, parent, pattern
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Rule, advice
from ckptdiff.diagnosis.identity_blocks import identity_blocks
from ckptdiff.diagnosis.shared_rules import CONSTANT
from ckptdiff.stats import equal_values

IDENTITY = Rule(
    "identity-block",
    "note",
    "A block's output matrices are zero, so the block passes its input on unchanged.",
    "Block expansion, as in LLaMA Pro, copies a block and zeroes these matrices, to train it "
    "afterwards. If the block's other matrices are not those of a neighbour, it is a warning.",
    "None is needed before training. After training, check that the new blocks were not frozen.",
)

_LEAST_TABLE_ROWS = 8  # token-type tables of one or two zero rows are common, and harmless


def check(case: Case) -> Effects:
    yield from _of_matrices(case)
    if reset := _reset_statistics(case):
        yield CONSTANT.found(
            f"{brief(reset)} have counted batches, but their running means are all 0 and their "
            "variances all 1: the statistics were reset. In eval mode they normalise nothing.",
            advice("estimate them again, with torch.optim.swa_utils.update_bn(loader, model)"),
            tensors=[f"{layer}.running_{what}" for layer in reset for what in ("mean", "var")],
            severity="warning",
        )


def _reset_statistics(case: Case) -> list[str]:
    constants = {name: scan.constant for name, scan in case.values.scans().items()}
    return [
        layer
        for name, value in constants.items()
        if name.endswith(".running_var") and value == 1
        if constants.get(f"{(layer := parent(name))}.running_mean") == 0
        if (batches := f"{layer}.num_batches_tracked") in case.draft.tensors
        if case.values.readable(batches) and case.draft.tensors[batches].values().any()
    ]


def _of_matrices(case: Case) -> Effects:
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
    confirmed = case.has_transformers_model  # which tells how it is initialised
    names = (
        _learned_matrices(case, list(constant)) if confirmed else _plausible(case, list(constant))
    )
    blocks = identity_blocks(case, (name for name in names if constant[name] == 0))
    if blocks:
        yield _identities(case, blocks)
    if names := [name for name in names if not any(name in own for own in blocks.values())]:
        values = listing([f"{value:g}" for value in sorted({constant[name] for name in names})])
        yield CONSTANT.found(
            f"Every value is {values} in {count(len(names), 'matrix', 'matrices')}: "
            f"{brief(names)}. Training does not leave a matrix like that; it was never filled, or "
            f"was overwritten.",
            advice("use another copy of the checkpoint"),
            tensors=names,
            severity="error" if confirmed else "warning",
        )


def _identities(case: Case, blocks: dict[str, list[str]]) -> Diagnosis:
    message = f"The output matrices of {brief(blocks)} are zero, so the model skips over them."
    if all(_repeats_a_neighbour(case, block, zero) for block, zero in blocks.items()):
        return IDENTITY.found(
            f"{message} They are copies of their neighbours, as block expansion leaves them before "
            "training.",
            tensors=(name for names in blocks.values() for name in names),
        )
    return IDENTITY.found(
        f"{message} They were added and not yet trained, or were switched off.",
        advice("if you did not mean that, use another copy of the checkpoint"),
        tensors=(name for names in blocks.values() for name in names),
        severity="warning",
    )


def _repeats_a_neighbour(case: Case, block: str, zero: list[str]) -> bool:
    tensors = {n: t for n, t in case.draft.tensors.items() if case.values.readable(n)}
    stack, _, number = block.rpartition(".")
    own = {
        name.removeprefix(block): tensor
        for name, tensor in tensors.items()
        if name.startswith(f"{block}.") and name not in zero and len(tensor.shape) > 1
    }
    return any(
        all(other + n in tensors and equal_values(t, tensors[other + n]) for n, t in own.items())
        for other in (f"{stack}.{int(number) + step}" for step in (-1, 1))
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
        set(map(pattern, view.model.initially_constant(sorted(examples.values()))))
        if places
        else set()
    )
    return [name for name, place in places.items() if pattern(place) not in by_design]
