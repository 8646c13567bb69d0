from __future__ import annotations

from ckptdiff.comparison import RowOptions, is_same, rows_of
from ckptdiff.containers.torch_pickle import Wrapped
from ckptdiff.core.checkpoint import Part, is_optimizer
from ckptdiff.core.names import brief, count
from ckptdiff.core.results import TensorDiff
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis import Case, Effects, advice, lossless, undecided
from ckptdiff.diagnosis.base_weights import frozen_caveat
from ckptdiff.diagnosis.needs import INTACT_WEIGHTS, KNOWN_FORMAT, needs
from ckptdiff.diagnosis.shared_rules import UNGATHERED
from ckptdiff.diagnosis.training import whole_number
from ckptdiff.loaders.adapters import adapter_of
from ckptdiff.loaders.partitions import Partitions, find_partitions
from ckptdiff.loaders.partitions.dtensor import SHARDING_INFO
from ckptdiff.loaders.training_files import TRAINER_FOLDER
from ckptdiff.loaders.weight_sets import ADAPTER_WEIGHTS, weight_sets

_MAX_RANKS = 4096
_SAMPLED_VALUES = 4096
_SMALL = 2**-6  # below it, bfloat16 resolves a change of 1e-4


@needs(KNOWN_FORMAT, INTACT_WEIGHTS)
def check(case: Case) -> Effects:
    if is_optimizer(case.part_name):
        return
    symptom, names = _symptom(case)
    if symptom is None:
        return
    partitions = find_partitions(case.checkpoint.folder)
    whole = partitions.openers["model"]() if partitions else Part()
    whole = adapter_of(whole) if case.is_adapter else whole
    own_files = [file.source for file in whole.files] == [f.source for f in case.draft.source.files]
    usable = whole.tensors and not whole.damage and not own_files
    rows = _rows_against(case, whole) if usable else []
    if partitions and usable and _complete_it(rows, names):
        if witness := _witness(case, partitions, whole, rows, names):
            yield UNGATHERED.found(
                f"{symptom} The real weights are still in {partitions.where}.",
                lossless(
                    f"consolidate the weights from {partitions.where}", witness, frozen_caveat(case)
                ),
                tensors=names,
                fixed=case.draft.with_weights_of(whole, instead_of=case.draft.source),
                real_weights=partitions.where,
            )
            return
        step = partitions.step()
        # Only the usual weight files displace the partitions as the folder's model.
        folder = case.checkpoint.folder
        displaced = weight_sets(folder, None) or any(n in folder.files for n in ADAPTER_WEIGHTS)
        flag = " with --part partitions" if displaced else ""
        possibilities = {
            "they are the save that you mean": f"repair the folder{flag}",
            "training went on after them": "look for later partitions where it was trained",
        }
        yield UNGATHERED.found(
            f"{symptom} The partitions in {partitions.where} hold whole weights"
            f"{'' if step is None else f', of step {step:,}'}, but nothing shows that they are of "
            "the same save.",
            undecided(possibilities),
            tensors=names,
            settles=[
                *_explained(case, names),
                *(case.missing if case.has_model else ()),
            ],
            blocks_repair=True,
            partitions=partitions.where,
        )
    elif names:
        elsewhere = (
            f" The partitions beside it do not help: {whole.damage[0].message}."
            if whole.damage
            else ""
        )
        yield UNGATHERED.found(
            f"{symptom} The missing values are not in this checkpoint.{elsewhere}",
            advice(
                "look for the other ranks' files, or a global_step or .distcp folder, where it was "
                "trained"
            ),
            tensors=names,
            settles=_explained(case, names),
        )


def _explained(case: Case, names: list[str]) -> list[str]:
    misshapen = case.view.load.mismatched if case.has_model else ()
    return [*names, *case.model_names(names), *misshapen]


def _is_stored_as_its_twin(case: Case, name: str) -> bool:
    twins = case.blueprint.tie_of.get(case.model_names([name])[0], ()) if case.has_model else ()
    return any(twin in case.view.found and twin not in case.mismatched for twin in twins)


def _symptom(case: Case) -> tuple[str | None, list[str]]:
    """What shows it, and the tensors that are not whole. Without those it is only a suspicion."""
    tensors = case.draft.tensors
    mismatched = case.mismatched if case.has_model else {}
    # Where a refactoring shifted the indices, a norm's vector lands on a matrix's name.
    if mismatched and case.view.backend.strict and case.missing and case.unexpected:
        mismatched = {}
    stored = {s: shapes for name, shapes in mismatched.items() for s in case.view.stored_as(name)}
    if shards := [
        n for n, t in tensors.items() if isinstance(t, Wrapped) and t.shape != t.full_shape
    ]:
        return f"The file holds one rank's shard of {count(len(shards), 'tensor')}.", shards
    if not case.checkpoint.owns_folder and any(
        SHARDING_INFO in (f.metadata or {}) for f in case.draft.source.files
    ):
        return "The file holds one rank's slices, though it looks like a whole model.", list(
            tensors
        )
    empty = [
        n for n, t in tensors.items() if t.shape == (0,) and (n.endswith(".weight") or n in stored)
    ]
    if empty and all(_is_stored_as_its_twin(case, name) for name in empty):
        return None, []
    flat = [
        n for n, (found, expected) in stored.items() if len(found) == 1 < len(expected) and found[0]
    ]
    flat += [name for name in tensors if name.endswith("flat_param")]
    if flat and (empty or 2 * len(flat) >= len(stored) > 1 or flat[-1].endswith("flat_param")):
        size = tensors[flat[0]].numel
        return (
            f"{flat[0]} is a flat vector of {size:,} values: one rank's slice of FSDP's buffer. "
            f"In all, {count(len({*flat, *empty, *stored}), 'tensor')} are flat or empty.",
            [*flat, *empty, *stored],
        )
    if empty:
        return (
            f"{len(empty):,} of {count(len(tensors), 'tensor')} have shape [0] "
            f"({brief(empty, 2)}): the state dict was saved under ZeRO-3 or FSDP without "
            f"gathering.",
            empty,
        )
    if 2 * len(stored) > len(tensors) and (ranks := _ranks_that_explain(list(stored.values()))):
        return (
            f"{count(len(stored), 'tensor')} hold {ranks} of their rows: the other ranks' are "
            f"absent.",
            list(stored),
        )
    if "partitions" in case.checkpoint.parts and case.part_name == "model":
        if not tensors:
            return "The saved file holds no tensors.", []
        if case.has_model and case.missing and not case.unexpected:
            return f"The saved file lacks {brief(case.missing)}.", []
    return None, []


def _ranks_that_explain(shapes: list[list[list[int]]]) -> str | None:
    """The fraction, such as "1/4", if every tensor is cut alike and along its first axis only."""
    if any(len(found) != len(expected) or found[1:] != expected[1:] for found, expected in shapes):
        return None
    if not any(len(expected) == 1 for _, expected in shapes):
        return None  # a wrong count of experts or labels spares the norms; a rank's shard does not
    rows = {(found[0], expected[0]) for found, expected in shapes}
    for ranks in range(2, _MAX_RANKS):
        # The first rank, the last one, or all but the last.
        for held, start in ((1, 0), (1, ranks - 1), (ranks - 1, 0)):
            if all(
                f == max(min(held * -(-e // ranks), e - start * -(-e // ranks)), 0) for f, e in rows
            ):
                return f"{held}/{ranks}"
    return None


def _rows_against(case: Case, whole: Part) -> list[TensorDiff]:
    comparison = case.comparison_of(case.draft.tensors, whole.tensors)
    return rows_of(comparison, RowOptions(shapes_only=case.options.shapes_only))


def _survivors(rows: list[TensorDiff], broken: list[str]) -> list[TensorDiff]:
    lost = set(broken)
    return [
        row
        for row in rows
        if row.status not in ("only_a", "only_b", "reshaped") and row.name not in lost
    ]


def _complete_it(rows: list[TensorDiff], broken: list[str]) -> bool:
    """The partitions have every tensor, and agree with those that survived."""
    absent = [row for row in rows if row.status == "only_a" and not row.name.endswith("flat_param")]
    more = bool(broken) or any(row.status == "only_b" for row in rows)
    return (
        more
        and not set(broken).intersection(row.name for row in absent)
        and all(is_same(row, ignore_dtype=True) for row in _survivors(rows, broken))
    )


def _witness(
    case: Case, partitions: Partitions, whole: Part, rows: list[TensorDiff], broken: list[str]
) -> str | None:
    """What shows that the partitions are not those of an earlier or a later step."""
    own = {file.source for file in case.draft.source.files}
    if own <= {file.source for file in whole.files}:
        return "the file is one of those partitions"
    step = whole_number(case.training.state.get("global_step"))
    numbered = TRAINER_FOLDER.fullmatch(case.checkpoint.folder.name)
    if step is not None and numbered and partitions.step() in (step, None):
        return f"Trainer wrote both in its save of step {step:,}"
    first_rows = [row for row in rows if row.overlap and row.changed_values == 0]
    for row in [] if case.options.shapes_only else (*_survivors(rows, broken), *first_rows):
        # Frozen tensors and buffers are the same at every step.
        tensor = case.draft.tensors.get(row.name)  # a tied copy may be in the partitions alone
        trained = row.name_b in whole.trained or (not whole.trained and _has_moments(case, row))
        if trained and tensor and tensor.dtype.kind == "float" and _would_show_a_step(tensor):
            return f"{row.name} was being trained, and has the same values in both"
    return None


def _would_show_a_step(tensor: Tensor) -> bool:
    """In 16 bits, values near 1, such as a norm's, can sit out a whole fine-tune."""
    sample = tensor.values(0, _SAMPLED_VALUES)
    telling = sample if tensor.dtype.bits > 16 else sample[abs(sample) < _SMALL]
    return len(set(telling.tolist())) > 1


def _has_moments(case: Case, row: TensorDiff) -> bool:
    return row.name_b in (case.training.optimizer.state or {}).get("state", {})
