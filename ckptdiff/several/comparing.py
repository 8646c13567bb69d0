from __future__ import annotations

from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase

from ckptdiff import comparing
from ckptdiff.backends import Environment
from ckptdiff.comparing import Request
from ckptdiff.comparison import RowOptions
from ckptdiff.comparison import settings as differences
from ckptdiff.comparison.rows import one_sided_row
from ckptdiff.comparison.settings import Found, differences_in, skipped_in
from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import CkptdiffError, NothingToCompare
from ckptdiff.core.names import listing
from ckptdiff.core.results import CompareResult, SettingDiff, TensorDiff
from ckptdiff.loaders.members import PIPELINE_INDEX, components
from ckptdiff.loaders.side_files import CONFIG
from ckptdiff.model import Model
from ckptdiff.several.parts import one_part, summed_up

_SCHEDULER = "scheduler_config.json"


def compare(
    first: Checkpoint,
    second: Checkpoint | Model,
    request: Request,
    part: str | None,
    part_b: str | None,
) -> CompareResult:
    """The tensors of a further model have its name and a slash before their own."""
    if request.modules:
        return comparing.compare(first, second, request)
    if part_b is not None:
        first, part = one_part(first, part)
        if isinstance(second, Checkpoint):
            second, part_b = one_part(second, part_b)
        return comparing.compare(first, second, request, part, part_b)
    if request.runner and first.only_members and part is None:
        raise CkptdiffError("--run needs one model, of transformers; choose it with --part")
    if isinstance(second, Model) or part is not None:
        a, b = (_member(each, part) for each in (first, second))
        assert isinstance(a, Checkpoint)
        _needs_a_part(a, b)
        return comparing.compare(a, b, request, part if a is first and b is second else None)
    if not (first.members or second.members):
        return comparing.compare(first, second, request)
    if first.only_members != second.only_members:
        _needs_a_part(first, second)
    whole = CompareResult(
        ok=True,
        same_weights=True,
        a=first.location,
        b=second.location,
        shapes_only=request.rows.shapes_only,
        counts={},
        tensors=[],
        notices=[*first.notices, *second.notices],
    )
    if not first.only_members:
        whole = _attempt(first, second, request) or whole
    found = list(_of_components(first, second, request.environment))
    rows, parts = list(whole.tensors), {}
    for name in {**first.members, **second.members}:
        inner = _within(request.rows, name)
        if inner is None:
            continue
        if name not in first.members or name not in second.members:
            rows += _one_sided(name, first if name in first.members else second, first, inner)
        elif result := _attempt(
            first.members[name](), second.members[name](), replace(request, rows=inner, runner=None)
        ):
            parts[name] = result
            rows += [_named(name, row) for row in result.tensors]
            found += [replace(each, file=f"{name}/{each.file}") for each in result.settings]
    if not rows:
        raise CkptdiffError("--include and --exclude leave no tensor")
    apart = [*whole.settings, *differences_in(found)]
    lone = any(row.status.startswith("only_") for row in rows[len(whole.tensors) :])
    same = not lone and all(each.same_weights for each in (whole, *parts.values()))
    result = summed_up(whole, parts, None)
    return replace(
        result,
        ok=result.ok and same and not (request.strict and apart),
        same_weights=same,
        settings=apart,
        skipped=[*result.skipped, *skipped_in(found)],
        counts=dict(Counter(row.status for row in rows)),
        tensors=rows,
    )


def _member(side: Checkpoint | Model, part: str | None) -> Checkpoint | Model:
    return side.members[part]() if isinstance(side, Checkpoint) and part in side.members else side


def _needs_a_part(*sides: Checkpoint | Model) -> None:
    for side in sides:
        if isinstance(side, Checkpoint) and side.only_members:
            choices = listing(list(side.members), 8)
            raise CkptdiffError(
                f"{side.location} holds several models; choose with --part among {choices}"
            )


def _attempt(a: Checkpoint, b: Checkpoint, request: Request) -> CompareResult | None:
    try:
        return comparing.compare(a, b, request)
    except NothingToCompare:
        return None


def _within(options: RowOptions, name: str) -> RowOptions | None:
    """A pattern with a slash is for the parts that match what stands before it."""

    def inner(patterns: list[str]) -> list[str]:
        split = (pattern.rpartition("/") for pattern in patterns)
        return [rest for part, slash, rest in split if not slash or fnmatchcase(name, part)]

    include, exclude = inner(list(options.include)), inner(list(options.exclude))
    return (
        None
        if options.include and not include
        else replace(options, include=include, exclude=exclude)
    )


def _named(part: str, row: TensorDiff) -> TensorDiff:
    return replace(row, name=f"{part}/{row.name}", name_b=row.name_b and f"{part}/{row.name_b}")


def _one_sided(
    name: str, side: Checkpoint, first: Checkpoint, options: RowOptions
) -> list[TensorDiff]:
    part = side.members[name]().part()
    if part.damage:
        raise CkptdiffError(f"{side.location}/{name} is damaged: {part.damage[0].message}")
    rows = (one_sided_row(key, t, in_a=side is first) for key, t in part.tensors.items())
    return [_named(name, row) for row in rows if options.selects(row.name)]


def _of_components(first: Checkpoint, second: Checkpoint, environment: Environment) -> Found:
    """Those without weights: schedulers, tokenizers and processors."""
    ours, theirs = components(first.folder), components(second.folder)
    if bool(ours) != bool(theirs):
        yield SettingDiff(
            PIPELINE_INDEX,
            "components",
            list(ours) or None,
            list(theirs) or None,
            "only one side loads as a pipeline",
        )
    for name in {**ours, **theirs} if ours and theirs else ():
        folders = [each.folder.folders.get(name) for each in (first, second)]
        classes = [(listed.get(name) or "").removesuffix("Fast") for listed in (ours, theirs)]
        if not (all(classes) and folders[0] and folders[1]):
            x, y = (kind if kind and f else None for kind, f in zip(classes, folders, strict=True))
            if x != y:
                yield SettingDiff(PIPELINE_INDEX, name, x, y, "only one side has this component")
        elif name not in first.members:
            a, b = (Model(f.path, environment, folder=f) for f in filter(None, folders))
            a, b = (replace(each, config=each.json(_SCHEDULER) or {}) for each in (a, b))
            found = [*differences.of_tokenizers(a, b), *differences.of_processors(a, b)]
            found += differences.of_configs(a, b, any_kind=True) if a.config and b.config else ()
            for each in found:
                if isinstance(each, SettingDiff):
                    file = _SCHEDULER if each.file == CONFIG else each.file
                    effect = "the images are sampled differently" if a.config else each.effect
                    each = replace(each, file=f"{name}/{file}", effect=effect)
                yield each
