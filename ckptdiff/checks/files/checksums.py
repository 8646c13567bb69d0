from __future__ import annotations

from ckptdiff.comparison.integrity import failing_checksums
from ckptdiff.containers import read_file
from ckptdiff.containers.walk import flatten
from ckptdiff.core.findings import VALUES_CHECK
from ckptdiff.core.names import brief, count
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis import Case, Effects, Known, Rule, Skipped, advice
from ckptdiff.storage.memory import held_if_small

MISMATCH = Rule(
    "checksum-mismatch",
    "error",
    "Bytes in a PyTorch zip archive are not the ones that were written.",
    "Each entry has a CRC-32, which torch.load does not check: the file loads, with wrong values. "
    "safetensors and the legacy format have no checksum.",
    "None, and repair never rewrites such a file, which would get a fresh checksum. Copy the file "
    "again.",
    loses_values=True,
)


def check(case: Case) -> Effects:
    case.draft.source.fetch()
    if not case.options.reads_once:
        yield from check_weights(case)
    if case.checks_optimizer:
        yield from _check(case, case.training.optimizer.tensors, "optimizer")
    part = case.checkpoint.part(case.part_name)
    if case.checkpoint.format.partitioned and part.damage and not part.tensors:
        yield from _check_shards(case)


def _check_shards(case: Case) -> Effects:
    """With a rank's file lost there are no tensors, but the other ranks' files can be checked."""
    yield Skipped(VALUES_CHECK, "the weights cannot be put together")
    for file in case.checkpoint.part(case.part_name).files:
        if file.damage:
            continue
        inner = [read_file(held_if_small(entry)) for entry in file.embedded or ()]
        shards = {
            f"{n}.{k}": t for n, f in enumerate((file, *inner)) for k, t in flatten(f.root).items()
        }
        if any(each.damage for each in inner) or failing_checksums(shards, case.options.workers):
            yield MISMATCH.found(
                f"{file.source.name} has changed since it was written.",
                advice("copy the file again from where it was saved"),
                blocks_repair=True,
                file=file.source.name,
            )


def check_weights(case: Case) -> Effects:
    return _check(case, case.checkpoint.part(case.part_name).tensors, "model")


def _check(case: Case, tensors: dict[str, Tensor], part: str) -> Effects:
    readable = {name: t for name, t in tensors.items() if t not in case.known.unreadable}
    for file, names in failing_checksums(readable, case.options.workers).items():
        yield Known(unreadable=[tensors[name] for name in names])
        yield MISMATCH.found(
            f"{file} has changed since it was written, in {count(len(names), 'tensor')} of the "
            f"{part}: {brief(names)}. It will probably load, with wrong values.",
            advice("copy the file again from where it was saved"),
            tensors=names if part == "model" else (),
            about_files=[file] if part == "optimizer" else (),
            blocks_repair=part == "model" or part in case.draft.optimizers,
            file=file,
        )
