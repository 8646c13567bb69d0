"""Each command's arguments. The work is done by the function of the same name in the API."""

import sys
from dataclasses import replace
from typing import Annotated, Any, NoReturn

import typer

import ckptdiff
from ckptdiff.cli import options as opt
from ckptdiff.cli.options import flag, value
from ckptdiff.cli.output import Output, progress_bar
from ckptdiff.cli.project import take_settings

app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ckptdiff {ckptdiff.__version__}")
        raise typer.Exit


def _deliver(context: typer.Context, show_plan: bool = False, **of_report: object) -> NoReturn:
    """Calls the API's function of the command's name, whose arguments have the options' names."""
    given = dict(context.params)
    out = Output(given.pop("as_json"), given.pop("markdown"), given.pop("html", None))
    paths = given.pop("paths", ())
    arguments = opt.for_the_api({n: value for n, value in given.items() if n not in of_report})
    file = None if arguments.pop("isolated", True) else take_settings(arguments, paths)
    with progress_bar(show_plan):
        result = getattr(ckptdiff, context.command.name or "")(*paths, **arguments)
    out.finish(replace(result, settings_file=file) if file else result, **of_report)


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """fsck and diff for model weights: find out why a checkpoint misbehaves, and repair it."""


@app.command(epilog="Example: ckptdiff verify out/checkpoint-500 --against distilbert/distilgpt2")
def verify(
    context: typer.Context,
    checkpoint: opt.Ckpt,
    against: opt.Against = None,
    source: Annotated[
        str | None,
        value("--source", "MODEL", "The model that CKPT was converted, quantized or merged from."),
    ] = None,
    adapter: Annotated[
        str | None, value("--adapter", "ADAPTER", "The adapter that was merged into --source.")
    ] = None,
    server: opt.Server = None,
    server_model: opt.ServerModel = None,
    shapes_only: opt.ShapesOnly = False,
    strict: opt.Strict = None,
    isolated: opt.Isolated = False,
    ignore: opt.Ignore = None,
    every_note: Annotated[bool, flag("--all", "Show the harmless notes too.")] = False,
    data: Annotated[
        str | None,
        value("--data", "FILE", "Check this JSONL, CSV, Parquet or datasets folder too."),
    ] = None,
    columns: Annotated[
        list[str] | None, value("--column", "NAME", "A column of ids or text. Repeatable.")
    ] = None,
    run: opt.Run = False,
    text: opt.Text = None,
    device: opt.Device = None,
    part: opt.Part = None,
    model_class: opt.ModelClass = None,
    set_config: opt.Set = None,
    rename: opt.Rename = None,
    drop: opt.Drop = None,
    jobs: opt.Jobs = None,
    scheduler: opt.Scheduler = None,
    python: opt.Python = None,
    no_cache: opt.NoCache = False,
    html: opt.Html = None,
    markdown: opt.Markdown = False,
    as_json: opt.Json = False,
) -> None:
    """Name the root cause of what is wrong with a checkpoint.

    Exits 0 if there is no error, 1 if there is, and 2 if it could not check.
    """
    given = {
        "--part": [part],
        "--class": [model_class],
        "--set": set_config,
        "--rename": rename,
        "--drop": drop,
        "--ignore": ignore,
        "--python": [python],
        "--text": [text],
        "--device": [device],
    }
    repeated = [
        word for name, words in given.items() for w in words or () if w for word in (name, w)
    ]
    _deliver(context, repeated=repeated, every_note=every_note)


@app.command(epilog="Example: ckptdiff repair out/checkpoint-500 -o checkpoint-500-fixed")
def repair(
    context: typer.Context,
    checkpoint: opt.Ckpt,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT",
            help="A new folder, or a .safetensors, .pt or .bin file.",
        ),
    ] = None,
    against: opt.Against = None,
    dry_run: Annotated[bool, flag("--dry-run", "Show the plan and write nothing.")] = False,
    merge_adapter: Annotated[
        bool, flag("--merge-adapter", "CKPT is a LoRA adapter: write its base with it merged in.")
    ] = False,
    truncate_embeddings: Annotated[
        bool,
        flag(
            "--truncate-embeddings", "Cut the vocabulary to the --against model's size. Loses rows."
        ),
    ] = False,
    grow_embeddings: Annotated[
        bool,
        flag(
            "--grow-embeddings",
            "Add untrained rows, up to the --against model's or the tokenizer's size.",
        ),
    ] = False,
    rebuild_tables: Annotated[
        bool, flag("--rebuild-tables", "Overwrite sinusoidal tables that may be trained.")
    ] = False,
    extend_positions: Annotated[
        bool, flag("--extend-positions", "Add untrained rows to a learned position table.")
    ] = False,
    weights: Annotated[
        str | None, value("--weights", "FILE", "Which of two sets of weights in a folder to keep.")
    ] = None,
    dtype: Annotated[
        str | None, value("--dtype", "DTYPE", "Store as float32, bfloat16 or float16.")
    ] = None,
    max_shard_size: Annotated[
        str | None, value("--max-shard-size", "SIZE", "Split the weights into shards, such as 5GB.")
    ] = None,
    ignore: opt.Ignore = None,
    run: opt.Run = False,
    text: opt.Text = None,
    device: opt.Device = None,
    part: opt.Part = None,
    model_class: opt.ModelClass = None,
    set_config: opt.Set = None,
    rename: opt.Rename = None,
    drop: opt.Drop = None,
    jobs: opt.Jobs = None,
    python: opt.Python = None,
    no_cache: opt.NoCache = False,
    markdown: opt.Markdown = False,
    as_json: opt.Json = False,
) -> None:
    """Write a repaired copy. Without a flag, nothing learned is lost.

    Exits 0 if OUT verifies, 1 if errors remain, and 2 if it could not run.
    """
    _deliver(context, show_plan=not as_json)


@app.command(epilog="Example: ckptdiff compare out/checkpoint-500 distilbert/distilgpt2")
def compare(
    context: typer.Context,
    a: Annotated[str, typer.Argument(metavar="A", help="A file, a folder or a hub id.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The same, or a config.json.")],
    atol: Annotated[str, value("--atol", "X", "Values within atol + rtol * |b| are close.")] = "0",
    rtol: Annotated[str, value("--rtol", "X", "See --atol. Both default to 0.")] = "0",
    ignore_dtype: Annotated[
        bool, flag("--ignore-dtype", "Treat values as equal if only their dtype differs.")
    ] = False,
    include: Annotated[
        list[str] | None, value("--include", "GLOB", "Only these tensors. Repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None, value("--exclude", "GLOB", "Not these tensors. Repeatable.")
    ] = None,
    shapes_only: opt.ShapesOnly = False,
    strict: Annotated[
        bool, flag("--strict", "Exit with 1 if only the settings differ, too.")
    ] = False,
    every_row: Annotated[bool, flag("--all", "List every tensor, not a summary.")] = False,
    run: opt.Run = False,
    text: opt.Text = None,
    device: opt.Device = None,
    part: opt.Part = None,
    part_b: Annotated[
        str | None, value("--part-b", "NAME", "Another part for B, such as the EMA in A's file.")
    ] = None,
    jobs: opt.Jobs = None,
    scheduler: opt.Scheduler = None,
    no_cache: opt.NoCache = False,
    html: opt.Html = None,
    markdown: opt.Markdown = False,
    as_json: opt.Json = False,
) -> None:
    """Show how two checkpoints' weights and settings differ.

    Exits 0 if they are the same, 1 if they differ, and 2 if it could not compare.
    """
    _deliver(context, every_row=every_row)


@app.command(epilog="Example: ckptdiff trace . --run --text prompts.txt")
def trace(
    context: typer.Context,
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Folders of a project, or single models.")
    ],
    run: Annotated[bool, flag("--run", "Show each model's answers to a few prompts.")] = False,
    text: Annotated[
        str | None, value("--text", "FILE", "Prompts for --run, one on each line.")
    ] = None,
    data: Annotated[
        str | None, value("--data", "FILE", "Take the prompts from this training data instead.")
    ] = None,
    server: opt.Server = None,
    server_model: opt.ServerModel = None,
    device: opt.Device = None,
    strict: opt.Strict = None,
    isolated: opt.Isolated = False,
    shapes_only: opt.ShapesOnly = False,
    ignore: opt.Ignore = None,
    jobs: opt.Jobs = None,
    no_cache: opt.NoCache = False,
    html: opt.Html = None,
    markdown: opt.Markdown = False,
    as_json: opt.Json = False,
) -> None:
    """Find a project's models, and the step at which one broke.

    Exits 0 if no model has an error, 1 if one has, and 2 if it could not check.
    """
    _deliver(context)


@app.command(
    epilog="Example: ckptdiff watch -- python train.py",
    context_settings={"allow_interspersed_args": False},
)
def watch(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Your own command.")
    ],
    report: Annotated[str | None, value("--report", "FILE", "Write the findings as JSON.")] = None,
    records: Annotated[
        str | None, value("--records", "DIR", "Keep the saves' records here, not in .ckptdiff.")
    ] = None,
    strict: Annotated[
        bool | None, flag("--strict/--no-strict", "Exit with 1 on an error or a warning.")
    ] = None,
    isolated: opt.Isolated = False,
    ignore: opt.Ignore = None,
) -> None:
    """Run a command, and catch the faults in how it saves and loads.

    Exits with the command's own code.
    """
    from ckptdiff.cli.watch import run_watched

    given: dict[str, Any] = {"ignore": ignore}
    given |= {} if strict is None else {"strict": strict}
    file = None if isolated else take_settings(given)
    run_watched(command, report, records, bool(given.get("strict")), given["ignore"] or [], file)


@app.command(epilog="Example: ckptdiff timeline out")
def timeline(
    context: typer.Context,
    run: Annotated[str, typer.Argument(metavar="RUN", help="A folder of numbered checkpoints.")],
    against: Annotated[
        str | None, value("--against", "MODEL", "The model, for checkpoints that have no config.")
    ] = None,
    shapes_only: opt.ShapesOnly = False,
    strict: opt.Strict = None,
    isolated: opt.Isolated = False,
    ignore: opt.Ignore = None,
    model_class: opt.ModelClass = None,
    jobs: opt.Jobs = None,
    scheduler: opt.Scheduler = None,
    no_cache: opt.NoCache = False,
    html: opt.Html = None,
    markdown: opt.Markdown = False,
    as_json: opt.Json = False,
) -> None:
    """Show a run checkpoint by checkpoint, and name the last good one.

    Exits 0 if no checkpoint has an error, 1 if one has, and 2 if it could not check.
    """
    _deliver(context)


@app.command(epilog="Example: ckptdiff explain error.txt --against openai/whisper-tiny")
def explain(
    error_file: Annotated[
        str,
        typer.Argument(metavar="ERROR_FILE", help="A traceback or a log; - reads standard input."),
    ],
    against: Annotated[
        str | None,
        value("--against", "MODEL", "The model that failed: as for verify."),
    ] = None,
    checkpoint: Annotated[
        str | None,
        value("--checkpoint", "CKPT", "What was being loaded or run; it is verified too."),
    ] = None,
    model_class: opt.ModelClass = None,
    no_cache: opt.NoCache = False,
    markdown: opt.Markdown = False,
    as_json: opt.Json = False,
) -> None:
    """Name the cause of an error message.

    Exits 0 if a cause was found, 1 if the error is not recognised, and 2 if it could not run.
    """
    out = Output(as_json, markdown)
    from ckptdiff.explainer.text import read_stream, read_text

    text = read_stream(sys.stdin.buffer) if error_file == "-" else read_text(error_file)
    # The line break keeps a text of one word from being taken for a path.
    result = ckptdiff.explain(
        f"{text}\n", against, model_class=model_class, cache=not no_cache, checkpoint=checkpoint
    )
    out.finish(result)


@app.command(epilog="Example: ckptdiff inspect out/checkpoint-500 --part optimizer")
def inspect(
    checkpoint: opt.Ckpt,
    every_row: Annotated[bool, flag("--all", "Do not fold repeated layers.")] = False,
    part: opt.Part = None,
    markdown: opt.Markdown = False,
    as_json: opt.Json = False,
) -> None:
    """List a checkpoint's layout, parts and tensors."""
    out = Output(as_json, markdown)
    result = ckptdiff.inspect(checkpoint, part=part)
    out.finish(result, every_row=every_row)


@app.command(epilog="Example: ckptdiff rules embedding-mismatch")
def rules(
    rule: Annotated[str | None, typer.Argument(metavar="[RULE]", help="A rule to explain.")] = None,
    markdown: opt.Markdown = False,
    as_json: opt.Json = False,
) -> None:
    """List the rules that verify, timeline and explain apply, or explain one."""
    out = Output(as_json, markdown)
    result = ckptdiff.rules(rule)
    out.finish(result)
