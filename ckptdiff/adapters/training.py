"""What training changed in the base's config, as far as the files beside an adapter show it."""

from __future__ import annotations

from dataclasses import replace

from ckptdiff.adapters.adapter import Adapter
from ckptdiff.backends import TransformersBackend, Unavailable
from ckptdiff.core.config_edits import without
from ckptdiff.core.files import Folder
from ckptdiff.loaders.side_files import CONFIG
from ckptdiff.loaders.tokenizer import first_vocabulary

PAD_FIELDS = ("pad_token_id", "text_config.pad_token_id")

_OF_THE_BASE = ("dtype", "torch_dtype", "tie_word_embeddings", "architectures")


def as_trained(adapter: Adapter, model: TransformersBackend) -> TransformersBackend:
    """PEFT saves no config, but people do: it has their labels, or their longer context."""
    own, stated = adapter.model.config, model.config
    if not own or own.get("model_type") != stated.get("model_type"):
        return _with_pad_of_tokenizer(adapter, model, recorded=False)
    config = without(own, ("quantization_config", *_OF_THE_BASE))
    trained = replace(model, config=config | {k: stated[k] for k in _OF_THE_BASE if k in stated})
    if trained.blueprint.shapes != model.blueprint.shapes:
        raise Unavailable(f"the {CONFIG} beside it describes other shapes than its base has")
    return _with_pad_of_tokenizer(adapter, trained, recorded=True)


def _with_pad_of_tokenizer(
    adapter: Adapter, model: TransformersBackend, recorded: bool
) -> TransformersBackend:
    """Trainer sets the config's pad id to the tokenizer's, as training scripts do.

    A decoder's classifier finds the end of each text by that id, and refuses batches without one.
    `recorded` says that the config was saved from the trained model, so that its id stands.
    """
    pad, blueprint = pad_id_in(adapter.folders), model.blueprint
    if pad is None:
        return model
    stated = {f: blueprint.fields[f] for f in PAD_FIELDS if f in blueprint.fields}
    classifies = blueprint.class_name.endswith("SequenceClassification")
    replaces = not recorded and (classifies or pad != pad_id_in([adapter.base.folder]))
    edits = {
        field: pad
        for field, value in stated.items()
        if value != pad and (classifies if value is None else replaces)
    }
    # Such a model takes the id as it is built, so setting it for training changed nothing.
    if not edits or model.pad_affects_positions():
        return model
    padded = model.with_edits(edits)
    return model if padded.blueprint.refusal else padded  # it refuses an id that has no row


def pad_id_in(folders: list[Folder]) -> int | None:
    """That of the first tokenizer in these folders."""
    vocabulary = first_vocabulary(folders)
    return vocabulary.id_of("pad_token") if vocabulary else None
