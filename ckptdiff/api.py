"""One function for each command. Each returns a typed result, or raises CkptdiffError."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from ckptdiff.backends import Environment
from ckptdiff.catalogue import every_rule, rule_examples, rule_names
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.dtypes import BY_NAME
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.findings import Finding
from ckptdiff.core.names import as_list
from ckptdiff.core.results import (
    CompareResult,
    InspectResult,
    RepairResult,
    RuleInfo,
    RulesResult,
    VerifyResult,
)
from ckptdiff.inputs import (
    Against,
    Weights,
    Where,
    merged_step,
    naming_stand_ins,
    open_backend,
    open_model,
    open_modules,
    open_one_model,
    open_runner,
    open_source,
    open_weights,
    with_runs,
)
from ckptdiff.loaders import open_checkpoint
from ckptdiff.loaders.shards import is_index
from ckptdiff.model import model_of, open_reference
from ckptdiff.storage import Location, locate

# The heavier layers are imported where they are used, so that each command loads only its own.
if TYPE_CHECKING:
    from ckptdiff.core.run_results import ExplainResult, TimelineResult, TraceResult
    from ckptdiff.diagnosis import Options
    from ckptdiff.stats import Workers


@naming_stand_ins
def inspect(checkpoint: Weights, *, part: str | None = None) -> InspectResult:
    """List what a checkpoint holds, without reading its values."""
    from ckptdiff.several import inspecting

    return inspecting.inspect(open_weights(checkpoint), part)


@naming_stand_ins
def compare(
    a: Weights,
    b: Weights,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    ignore_dtype: bool = False,
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
    shapes_only: bool = False,
    part: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    cache: bool = True,
    run: bool = False,
    text: Where | None = None,
    device: str | None = None,
    strict: bool = False,
    part_b: str | None = None,
    inputs: object = None,
) -> CompareResult:
    """Say how the weights and settings of `a` differ from those of `b`, which may be a config."""
    from ckptdiff import comparing
    from ckptdiff.comparison import RowOptions
    from ckptdiff.several.comparing import compare as compare_parts
    from ckptdiff.stats import Tolerance

    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise CkptdiffError("atol and rtol must be finite and not negative")
    only_run = run and not (text or device or part or part_b or shapes_only)
    modules = None if inputs is None else open_modules(a, b, inputs, only_run)
    first, place_b = open_weights(a), locate(b) if isinstance(b, (str, os.PathLike)) else None
    environment, is_config = Environment(cache=cache), place_b is not None and _is_config(place_b)
    runner = open_runner(environment, run and not modules, text, device, shapes_only or is_config)
    rows = RowOptions(
        Tolerance(atol, rtol),
        as_list(include),
        as_list(exclude),
        shapes_only or is_config,
        patterns=True,
    )
    workers = _workers(jobs, scheduler)
    request = comparing.Request(
        rows, environment, workers, ignore_dtype or is_config, strict, runner, modules
    )
    if place_b and is_config:
        return compare_parts(first, open_reference(place_b, environment), request, part, part_b)
    return compare_parts(
        first, open_checkpoint(place_b) if place_b else open_weights(b), request, part, part_b
    )


@naming_stand_ins
def verify(
    checkpoint: Weights,
    against: Against | None = None,
    *,
    shapes_only: bool = False,
    strict: bool = False,
    ignore: Iterable[str] = (),
    data: Where | None = None,
    columns: Iterable[str] = (),
    part: str | None = None,
    model_class: str | None = None,
    set_config: Mapping[str, object] | None = None,
    rename: Mapping[str, str] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    cache: bool = True,
    python: Where | None = None,
    run: bool = False,
    text: Where | None = None,
    device: str | None = None,
    source: Weights | None = None,
    adapter: Weights | None = None,
    drop: Iterable[str] = (),
    server: str | None = None,
    server_model: str | None = None,
) -> VerifyResult:
    """Check a checkpoint against `against`, or its own config, and name what is wrong."""
    from ckptdiff.several import verifying

    environment = Environment(None if python is None else os.fspath(python), cache)
    reference, backend = open_backend(against, environment)
    options = replace(
        _options(environment, ignore, model_class, _workers(jobs, scheduler)),
        part=part,
        config_edits=_edits(set_config),
        renames=_name_changes(rename, drop),
        backend=backend,
        shapes_only=shapes_only,
    )
    options = with_runs(options, run, text, device, server, server_model)
    if (columns := as_list(columns)) and data is None:
        raise CkptdiffError("--column needs --data")
    rows = None
    if data is not None:
        from ckptdiff.preflight import Data

        rows = Data(locate(data, hub_ids=False), columns)
    opened, of_the_step = open_one_model(checkpoint), list[Finding]()
    if adapter is not None:
        adapter, of_the_step = merged_step(opened, adapter, source, reference, options)
    if source is not None or adapter is not None:
        options = replace(options, source=open_source(source, adapter, reference, options, opened))
    result = verifying.verify(opened, reference, options, strict, rows)
    return verifying.with_findings(result, of_the_step, options, strict)


@naming_stand_ins
def trace(
    *paths: Where,
    run: bool = False,
    text: Where | None = None,
    data: Where | None = None,
    device: str | None = None,
    strict: bool = False,
    shapes_only: bool = False,
    ignore: Iterable[str] = (),
    jobs: int | None = None,
    cache: bool = True,
    server: str | None = None,
    server_model: str | None = None,
    ignore_in: Callable[[str], Iterable[str]] | None = None,
) -> TraceResult:
    """Find the models under these paths, and the step at which one of them broke."""
    from ckptdiff import tracing
    from ckptdiff.model.prompts import prompts_in_text
    from ckptdiff.preflight import Data
    from ckptdiff.preflight.prompts import required_prompts

    if data is not None and (text is not None or not run):
        raise CkptdiffError("give --text or --data, not both" if run else "--data needs --run")
    options = _options(Environment(cache=cache), ignore, None, _workers(jobs))
    options = replace(options, shapes_only=shapes_only)
    options = with_runs(options, run, text, device, server, server_model)
    prompts = prompts_in_text(options.runner.text if options.runner else None)
    if data is not None:
        prompts = required_prompts(Data(locate(data, hub_ids=False)))
    given = [e for each in paths for e in (each if isinstance(each, (list, tuple)) else [each])]

    options = replace(options, ignore_in=ignore_in) if ignore_in else options
    return tracing.trace([locate(each) for each in given or ["."]], options, strict, prompts)


@naming_stand_ins
def timeline(
    run: Where,
    against: Against | None = None,
    *,
    shapes_only: bool = False,
    strict: bool = False,
    ignore: Iterable[str] = (),
    model_class: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    cache: bool = True,
) -> TimelineResult:
    """Verify every checkpoint of a run, and say what happened from one to the next."""
    from ckptdiff import history

    options = _options(Environment(cache=cache), ignore, model_class, _workers(jobs, scheduler))
    options = replace(options, shapes_only=shapes_only, reads_once=True)
    return history.timeline(locate(run), open_model(against, options.environment), options, strict)


@naming_stand_ins
def explain(
    error: Where | BaseException,
    against: Against | None = None,
    *,
    model_class: str | None = None,
    cache: bool = True,
    checkpoint: Weights | None = None,
) -> ExplainResult:
    """Name the cause of an error: an exception, its text, or the path of a file that holds it."""
    from ckptdiff import explainer
    from ckptdiff.explainer.text import text_of
    from ckptdiff.several import verifying

    options = _options(Environment(cache=cache), (), model_class, _workers(None))
    reference, backend = open_backend(against, options.environment)
    options = replace(options, backend=backend)
    text = text_of(error)
    if checkpoint is None:
        return explainer.explain(text, reference, options)
    opened = open_weights(checkpoint)
    files = verifying.verify(opened, reference, options, False, None)
    if against is None and opened.config:
        reference = model_of(opened, options.environment)
    return replace(explainer.explain(text, reference, options, files, opened), live=files.live)


@naming_stand_ins
def repair(
    checkpoint: Weights,
    output: Where | None = None,
    against: Against | None = None,
    *,
    dry_run: bool = False,
    truncate_embeddings: bool = False,
    grow_embeddings: bool = False,
    rebuild_tables: bool = False,
    extend_positions: bool = False,
    weights: str | None = None,
    dtype: str | None = None,
    max_shard_size: str | int | None = None,
    ignore: Iterable[str] = (),
    part: str | None = None,
    model_class: str | None = None,
    set_config: Mapping[str, object] | None = None,
    rename: Mapping[str, str] | None = None,
    jobs: int | None = None,
    cache: bool = True,
    python: Where | None = None,
    run: bool = False,
    text: Where | None = None,
    device: str | None = None,
    merge_adapter: bool = False,
    drop: Iterable[str] = (),
) -> RepairResult:
    """Write a repaired copy of a checkpoint to `output`, which must not exist."""
    from ckptdiff import repairer
    from ckptdiff.core.units import parse_size
    from ckptdiff.several import repairing

    if output is None and not dry_run:
        raise CkptdiffError("repair needs an output (-o OUT), or --dry-run")
    if dtype not in (None, "float32", "bfloat16", "float16"):
        raise CkptdiffError(f"--dtype must be float32, bfloat16 or float16, not {dtype}")
    asked = {
        "--truncate-embeddings": truncate_embeddings,
        "--grow-embeddings": grow_embeddings,
        "--rebuild-tables": rebuild_tables,
        "--extend-positions": extend_positions,
    }
    flags = frozenset(flag for flag, given in asked.items() if given)
    environment = Environment(None if python is None else os.fspath(python), cache)
    reference, backend = open_backend(against, environment)
    options = replace(
        _options(environment, ignore, model_class, _workers(jobs)),
        part=part,
        config_edits=_edits(set_config),
        renames=_name_changes(rename, drop),
        backend=backend,
        repairing=True,
        flags=flags,
        weights=weights,
        runner=open_runner(environment, run, text, device, False),
    )
    shard_bytes = None if max_shard_size is None else parse_size(max_shard_size)
    return repairing.repair(
        open_weights(checkpoint),
        None if output is None else os.fspath(output),
        reference,
        options,
        repairer.Storing(BY_NAME[dtype] if dtype else None, shard_bytes),
        dry_run,
        merge_adapter,
    )


def rules(name: str | None = None) -> RulesResult:
    """Describe every rule, or the named one."""
    known, examples = every_rule(), rule_examples()
    chosen = (known[each] for each in (rule_names([name]) if name else known))
    described = [
        RuleInfo(r.name, r.severity, r.summary, r.explanation, r.fix, examples[r.name])
        for r in chosen
    ]
    return RulesResult(ok=True, rules=described)


def _options(
    environment: Environment, ignore: Iterable[str], model_class: str | None, workers: Workers
) -> Options:
    from ckptdiff.diagnosis import Options

    if "requested-change" in (ignore := as_list(ignore)):
        raise CkptdiffError(
            "requested-change cannot be ignored; leave out --set and --rename instead"
        )
    ignored = frozenset(rule_names(ignore))
    return Options(
        model_class=model_class, ignore=ignored, workers=workers, environment=environment
    )


def _edits(set_config: Mapping[str, object] | None) -> Config:
    try:
        return dict(json.loads(json.dumps(dict(set_config or {}))))
    except (TypeError, ValueError) as error:
        raise CkptdiffError(f"set_config takes values that JSON can hold: {error}") from error


def _name_changes(rename: Mapping[str, str] | None, drop: Iterable[str]) -> dict[str, str | None]:
    dropped = dict.fromkeys(as_list(drop))
    if both := dropped.keys() & (rename or {}).keys():
        raise CkptdiffError(f"{min(both)} is given to both --rename and --drop")
    return {**(rename or {}), **dropped}


def _workers(jobs: int | None, scheduler: str | None = None) -> Workers:
    from ckptdiff.stats import Workers

    if jobs is not None and jobs < 1:
        raise CkptdiffError("jobs must be at least 1")
    return Workers(jobs, scheduler)


def _is_config(location: Location) -> bool:
    name = location.file.name if location.file else ""
    return name.endswith(".json") and not is_index(name)
