from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ckptdiff import repairer, verifier
from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.findings import errors_in
from ckptdiff.core.results import RepairResult
from ckptdiff.diagnosis import Options
from ckptdiff.model import Model, reference_for
from ckptdiff.repairer.contents import BARE_ENDINGS
from ckptdiff.repairer.staging import checked_output
from ckptdiff.several.parts import chosen, in_part, joined, summed_up
from ckptdiff.verifier.members import options_for_member, refuse_edits


def repair(
    checkpoint: Checkpoint,
    where: str | None,
    reference: Model | None,
    options: Options,
    storing: repairer.Storing,
    dry_run: bool,
    merge_adapter: bool,
) -> RepairResult:
    if where is not None:
        checked_output(where, checkpoint)  # one part's copy must not land in the whole either
    checkpoint, part = chosen(checkpoint, options.part)
    options, bare = replace(options, part=part), (where or "").endswith(BARE_ENDINGS)
    if bare and checkpoint.only_members:
        raise CkptdiffError(
            f"{checkpoint.location} holds several models, so the output must be a folder; or "
            "choose one with --part"
        )
    if merge_adapter:
        _refuse_faulty_parts(checkpoint, options)
    if not checkpoint.members or merge_adapter or bare:
        checkpoint.members = {}  # a merge copies them, and a bare file leaves them out
        reference = reference_for(checkpoint, reference)
        return repairer.repair(
            checkpoint, where, reference, options, storing, dry_run, merge_adapter
        )
    refuse_edits(checkpoint, options)
    parts: dict[str, RepairResult] = {}

    def repair_parts(target: Path | None) -> list[RepairResult]:
        """They go into the folder's hidden copy, so that all appears at once or not at all."""
        for name, opener in checkpoint.members.items():
            member = opener()
            parts[name] = repairer.repair(
                member,
                None if target is None else str(target / name),
                reference_for(member, reference, inside=True),
                options_for_member(options),
                storing,
                dry_run=target is None,
                merge_adapter=False,
            )
        return list(parts.values())

    whole = repairer.repair(
        checkpoint, where, reference, options, storing, dry_run, False, repair_parts
    )
    if not parts:
        repair_parts(None)
    own_part = None if checkpoint.only_members else "model"
    applied = in_part(whole.applied, own_part) if own_part else list(whole.applied)
    left_out, results = list(whole.not_carried), [whole, *parts.values()]
    for name, result in parts.items():
        if whole.output or dry_run:
            applied += in_part(result.applied, name)
            left_out += [f"{name}/{file}" for file in result.not_carried]
        else:  # what would have been fixed is still wrong
            parts[name] = replace(result, findings=[*result.applied, *result.findings])
    checked = [each for each in results if each.model_class]
    fits = [each.fits_model for each in results if each.fits_model is not None]
    return replace(
        summed_up(whole, parts, own_part),
        applied=applied,
        not_carried=left_out,
        model_class=joined(each.model_class for each in checked),
        judged_by=joined(each.judged_by for each in checked),
        fits_model=all(fits) if fits else None,
    )


def _refuse_faulty_parts(adapter: Checkpoint, options: Options) -> None:
    for name, member in adapter.members.items():
        if errors := errors_in(
            verifier.verify(member(), None, options_for_member(options)).findings
        ):
            raise CkptdiffError(
                f"{adapter.location} cannot be merged: in {name}, {errors[0].message}"
            )
