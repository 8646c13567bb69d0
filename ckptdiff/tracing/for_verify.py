"""What verify takes from trace: the models in a project folder, and which step was merged."""

from __future__ import annotations

from contextlib import suppress

from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import CkptdiffError, NotACheckpoint
from ckptdiff.core.findings import Finding
from ckptdiff.core.names import as_argument, command_line, count, listing, shell_word
from ckptdiff.diagnosis import Options
from ckptdiff.model import Model
from ckptdiff.storage import Location
from ckptdiff.tracing.choices import earlier_step
from ckptdiff.tracing.graph import Node, by_run
from ckptdiff.tracing.lineage import link_models
from ckptdiff.tracing.opening import Bases, node_of
from ckptdiff.tracing.search import Found, Search

_MOST_LISTED = 8


def pointing_to_trace(error: NotACheckpoint, place: Location) -> NotACheckpoint:
    paths: list[str] = []
    with suppress(CkptdiffError):  # too much to search
        models = [] if place.file else Search().under([place]).models
        paths = [*{(m.run.location if m.run else m.location).text: None for m in models}]
    if not paths or paths == [place.text]:
        return error
    commands = [f"`{command_line('verify', as_argument(path))}`" for path in paths]
    return NotACheckpoint(
        f"{place.text} is not one model, but holds {count(len(paths), 'model')}. `ckptdiff trace "
        f"{shell_word(as_argument(place.text))}` checks them all, and finds the step at which one "
        f"broke. For one at a time: {listing(commands, _MOST_LISTED)}"
    )


def merged_checkpoint(
    checkpoint: Checkpoint, run: Location, base: Model | None, options: Options
) -> tuple[str, list[Finding]] | None:
    """The checkpoint of a run of adapters that the model was merged from, if its values show it."""
    environment = options.environment
    saves = [node_of(found, environment) for found in Search().under([run]).models if found.run]
    saves = next((each for each in by_run(saves).values() if each[0].is_adapter), [])
    if len(saves) < 2:
        return None
    node = node_of(Found(Location(checkpoint.location, checkpoint.folder), checkpoint), environment)
    bases, given = Bases([], environment), Node(base.name, None, base) if base else None
    for save in saves:
        if given:
            save.base = given
        else:
            bases.name_bases_of(save)
    link_models([*([given] if given else bases.added), *saves, node], options.workers, False)
    source = node.parents[-1] if node.parents else None
    if source is None or source not in saves:
        return None
    sound = [save for save in saves if save.model]
    return source.path, list(earlier_step(node.path, "merged", source, sound))
