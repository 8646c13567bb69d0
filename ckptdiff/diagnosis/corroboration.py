"""Evidence for a config edit from outside the config: the run, the index and the optimizer."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ckptdiff.backends import Blueprint
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import Edits
from ckptdiff.diagnosis.case import Case
from ckptdiff.diagnosis.draft import Draft
from ckptdiff.diagnosis.optimizers import optimized_parameters, optimizer_was_made_for
from ckptdiff.lineage.finder import other_saves
from ckptdiff.loaders.shards import weight_map
from ckptdiff.loaders.side_files import CONFIG, json_object

_MOST_SIBLINGS = 8


def run_configs(case: Case) -> Iterator[tuple[str, Config]]:
    """The configs of the run's other checkpoints, where they differ from this one's."""
    own = case.checkpoint.config
    if own and case.checkpoint.owns_folder:
        for sibling in other_saves(case.checkpoint.folder)[:_MOST_SIBLINGS]:
            config = json_object(sibling.files.get(CONFIG))
            if config != own and case.fields_of(config):
                yield f"{sibling.name} of the same run", config


def other_configs(case: Case) -> Iterator[tuple[str, Config]]:
    """Descriptions of the model apart from the config in use, the closest first."""
    own = case.checkpoint.config
    if case.foreign_config:
        yield "its own config.json", own or {}
    elif own:
        yield from run_configs(case)
        if case.reference and case.reference_fields:
            yield case.reference.name, case.reference.config


def confirmed_by(case: Case, configs: Iterator[tuple[str, Config]], edits: Edits) -> str | None:
    for name, config in configs:
        fields = case.fields_of(config)
        if all(field in fields and fields[field] == value for field, value in edits.items()):
            return f"{name} has the same {'value' if len(edits) == 1 else 'values'}"
    return None


def save_proves_tensors_lost(case: Case, smaller: Draft) -> bool:
    """Whether the save itself shows a model with more tensors than `smaller` describes."""
    part, blueprint = case.draft.source, case.view_of(smaller).blueprint
    return (
        len(weight_map(part.index)) > len(part.tensors)
        or _counted_values(case) == _values(case.blueprint) > _values(blueprint)
        or optimized_parameters(case) > len(blueprint.parameters)
    )


def save_proves_smaller_model(case: Case, smaller: Draft) -> str | None:
    """The part of the save that shows the model to have been just what `smaller` describes."""
    blueprint = case.view_of(smaller).blueprint
    if optimizer_was_made_for(case, blueprint):
        return "the optimizer was made for just these parameters"
    if _counted_values(case) == _values(blueprint):
        return "the index counts just these parameters"
    return None


def _counted_values(case: Case) -> object:
    """save_pretrained asks the model for this count, whatever state dict it is given."""
    metadata = (case.draft.source.index or {}).get("metadata")
    return metadata.get("total_parameters") if isinstance(metadata, dict) else None


def _values(blueprint: Blueprint) -> int:
    return sum(math.prod(blueprint.shapes.get(name, [0])) for name in blueprint.parameters)
