from __future__ import annotations

from ckptdiff.backends import Unavailable
from ckptdiff.backends.answers import InvalidConfig, TooLarge
from ckptdiff.core.checkpoint import is_optimizer
from ckptdiff.core.config_edits import flat_fields, leaf
from ckptdiff.core.names import indices, listing
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Rule, Skipped, advice
from ckptdiff.diagnosis.config_fix import config_fix
from ckptdiff.diagnosis.shared_rules import UNCHECKED
from ckptdiff.loaders.members import modules
from ckptdiff.loaders.side_files import CONFIG, GENERATION_CONFIG, Parsed, read_json

INVALID = Rule(
    "config-invalid",
    "error",
    "transformers refuses to build a model from the config, or builds one without layers.",
    "Its values contradict each other, such as a layer count and the length of `layer_types`. The "
    "message quotes the library.",
    "If one value from the config's own lists or from `--against` makes every tensor fit, repair "
    "sets it. Otherwise use `--set FIELD=VALUE`.",
)

_MOST_TRIALS = 24
_DEPTHS = ("num_hidden_layers", "n_layer", "text_config.num_hidden_layers")


def check(case: Case) -> Effects:
    if is_optimizer(case.part_name) or case.is_adapter or case.checkpoint.format.exporter:
        return
    if case.is_diffusion_lora:
        return
    above = case.checkpoint.folder.parent
    if case.draft.config is None and case.checkpoint.owns_folder and above and modules(above):
        yield Skipped("names and shapes", "of sentence-transformers' modules only Dense is built")
        return
    try:
        _ = case.view.load
    except InvalidConfig as reason:
        yield _invalid(case, reason)
    except Unavailable as reason:
        config, damage = _own_config(case)
        # When the config itself is damaged, that finding has said it all.
        if case.draft.tensors and not (case.draft.config is None and config is None and damage):
            untyped = case.draft.config is None and config is not None
            why = f"{CONFIG} has no model_type; give a config with --against" if untyped else reason
            files = case.checkpoint.folder.files if case.checkpoint.owns_folder else {}
            if CONFIG not in files and GENERATION_CONFIG in files:  # save_pretrained writes both
                why = f"{CONFIG} is lost, so from_pretrained fails; give its base with --against"
            yield UNCHECKED.found(f"Names and shapes were not checked: {why}.", reason=str(why))


def _own_config(case: Case) -> Parsed:
    checkpoint = case.checkpoint
    return read_json(checkpoint.folder.files.get(CONFIG) if checkpoint.owns_folder else None)


def _invalid(case: Case, reason: InvalidConfig) -> Diagnosis:
    message = f"{case.view.backend.library} refuses {case.config_name}: {reason}"
    if isinstance(reason, TooLarge):
        message = f"The model of {case.config_name} was not built: {reason}"
    fields = flat_fields(case.draft.config or {})
    lengths = {len(v) for f, v in fields.items() if isinstance(v, list) and "layer" in leaf(f)}
    trials = [
        {f: n}
        for f, v in fields.items()
        if f.endswith("layers") and type(v) is int
        for n in lengths - {v}
    ]
    trials += [
        {f: v} for f, v in case.reference_fields.items() if type(v) is int and fields.get(f, v) != v
    ]
    trials += [{"num_classes": v} for f, v in fields.items() if leaf(f) == "num_classes"]
    fitting = [e for e in trials[:_MOST_TRIALS] if case.fits(case.draft.with_config(e))]
    fitting = [edits for n, edits in enumerate(fitting) if edits not in fitting[:n]]
    if len(fitting) != 1:
        return INVALID.found(message, advice("correct the field with --set FIELD=VALUE"))
    fix, fixed = config_fix(
        case,
        fitting[0],
        "the config's own lists or the --against model give that value, and every tensor fits it",
    )
    explanation = listing([f"{field} should be {value}" for field, value in fitting[0].items()])
    return INVALID.found(f"{explanation}. {message}", fix, fixed=fixed, edits=fitting[0])


def check_depth(case: Case) -> Effects:
    """It builds, and it loads. Had layers been stored, the count would have been corrected."""
    config = case.checkpoint.config if case.foreign_config else case.draft.config
    fields = flat_fields(config or {})
    depths = [field for field in _DEPTHS if fields.get(field) == 0]
    if depths and not any(map(indices, case.draft.tensors)):
        yield INVALID.found(
            f"Its config has {depths[0]} 0, and no layer is stored: this is only an embedding and "
            "a head. The program that wrote it selected no layers, as a merge does with empty "
            "layer ranges.",
            advice("correct the layer ranges, and write the model again"),
            settles=case.missing,
        )
