"""Whether the base that was given for an adapter is the one that the adapter names."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from itertools import islice

from ckptdiff.comparator import Side
from ckptdiff.comparator.fidelity import gaps_of, paired
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.diagnosis.adapter import adapter_config
from ckptdiff.diagnosis.base_weights import weights_of
from ckptdiff.diagnosis.case import Case
from ckptdiff.loaders.reference import open_reference

_SAMPLED_TENSORS = 4


def unlike_named_base(case: Case, given: Side, targets: list[str]) -> str | None:
    """The named base, if it is on this machine and has other weights. No hub is asked."""
    name = adapter_config(case).get("base_model_name_or_path")
    if case.reference is None or not isinstance(name, str) or name == case.reference.name:
        return None
    with suppress(CkptdiffError):
        if not (folder := on_this_machine(name)):
            return None
        named = open_reference(folder)
        if weights := weights_of(named, values=True):
            found = paired(Side(weights.tensors, named.config), given, case.options.environment)
            sample = list(islice((n for n in targets if n in found.pairs), _SAMPLED_TENSORS))
            gaps = gaps_of(found, sample, case.options.workers)
            return None if all(gap.explained for gap in gaps.values()) else name
    return None


def on_this_machine(name: str) -> str | None:
    """The folder of a model that a file names by its path or its hub id. No hub is asked."""
    if os.path.isdir(name):
        return name
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return None
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # no hub id
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            return os.path.dirname(config)
    return None
