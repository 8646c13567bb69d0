"""What transformers accepts in the side files that are not the model's config."""

from __future__ import annotations

import dataclasses
from typing import Any

import transformers

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import one_line


def generation_refusal(_config: Config, _class_name: str | None, settings: dict[str, Any]) -> str:
    try:
        transformers.GenerationConfig.from_dict(dict(settings))
    except (OSError, ImportError):  # from_pretrained passes over the first; the second is ours
        return ""
    except Exception as error:
        return one_line(error)
    return ""


def trainer_state_fields(_config: Config, _class_name: str | None) -> list[str]:
    return [field.name for field in dataclasses.fields(transformers.TrainerState)]
