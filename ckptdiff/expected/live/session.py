"""The conditions under which transformers is run, and borrowing its private hooks."""

from __future__ import annotations

import importlib
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import huggingface_hub.constants
import torch
import transformers
import transformers.dynamic_module_utils
import transformers.integrations.deepspeed

from ckptdiff.errors import JudgeBroke

IS_V4 = transformers.__version__.startswith("4.")

# Hooks are process-wide, so two threads must not ask at once.
_one_at_a_time = threading.RLock()
# Every way from a config to code that is not installed leads through one of these. They are barred
# in case a config finds a way past `sanitized`.
_WAYS_TO_CODE = {
    "transformers.dynamic_module_utils": ("get_cached_module_file", "get_class_in_module"),
    "transformers.integrations.hub_kernels": ("get_kernel",),
    "kernels": ("get_kernel",),
    "torch": ("load",),
}


@contextmanager
def quiet_and_offline() -> Iterator[None]:
    """No log lines, no downloads that a config asks for, and the caller's random state intact."""
    with _one_at_a_time, ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        stack.enter_context(_variable("USE_HUB_KERNELS", "0"))
        stack.enter_context(replaced(transformers.utils.logging, "_tqdm_active", False))
        stack.enter_context(replaced(huggingface_hub.constants, "HF_HUB_OFFLINE", True))
        # Inside a training process these would make the loader act as one rank of many.
        stack.enter_context(_variable("ACCELERATE_USE_FSDP", "false"))
        zero3 = transformers.integrations.deepspeed
        stack.enter_context(replaced(zero3, "_hf_deepspeed_config_weak_ref", None))
        stack.enter_context(_variable("HF_DEACTIVATE_ASYNC_LOAD", "1"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)  # Whisper's formula is far off in bfloat16
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.enter_context(torch.no_grad())
        stack.enter_context(_no_outside_code())
        yield


@contextmanager
def _no_outside_code() -> Iterator[None]:
    thread = threading.get_ident()

    def barred(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:  # the caller's data loaders go on working
            return original(*args, **kwargs)
        # What callers expect offline, and so fall back from where they can.
        raise FileNotFoundError("ckptdiff loads no code that a config names")

    with ExitStack() as stack:
        # With no time to answer in, transformers refuses instead of asking the user.
        stack.enter_context(replaced(transformers.dynamic_module_utils, "TIME_OUT_REMOTE_CODE", 0))
        for module, functions in _WAYS_TO_CODE.items():
            with suppress(ImportError):
                owner = importlib.import_module(module)
                for name in vars(owner).keys() & functions:
                    stack.enter_context(hooked(owner, name, barred))
        yield


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    absent = object()
    original = vars(owner).get(name, absent)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is absent:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@contextmanager
def hooked(owner: Any, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Route calls of `owner.name` to `hook(original, *arguments)`."""
    original = getattr(owner, name, None)
    if original is None:
        raise changed_library(name)
    with replaced(owner, name, lambda *args, **kwargs: hook(original, *args, **kwargs)):
        yield


def changed_library(name: str) -> JudgeBroke:
    return JudgeBroke(
        f"transformers {transformers.__version__} does not use {name} as ckptdiff expects, so it "
        "cannot say what would load; install another release of one or the other"
    )


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    original = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if original is None:
            del os.environ[name]
        else:
            os.environ[name] = original
