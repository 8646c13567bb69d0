"""The worker's loop: a line of JSON names a function of this package, and a line answers."""

from __future__ import annotations

import gc
import importlib
import inspect
import json
import os
import signal
import sys
import threading
import time
import traceback
from typing import NoReturn

from ckptdiff.backends.answers import RELAYED_ERRORS, Unavailable
from ckptdiff.backends.libraries import installed
from ckptdiff.backends.records import decoded, type_hints
from ckptdiff.backends.worker import channel
from ckptdiff.core.errors import BackendBroke, one_line

__all__ = ["installed", "prepare", "serve"]

# In a training run these would make the loader act as one rank of many.
_OF_A_RANK = ("ACCELERATE_", "FSDP_", "TORCHELASTIC_", "RANK", "LOCAL_", "WORLD_SIZE", "MASTER_")
_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "0",
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
}


def serve(parent: int) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    questions = channel.streams()[0]
    for name in [name for name in os.environ if name.startswith(_OF_A_RANK)]:
        del os.environ[name]
    os.environ.update(_VARIABLES)
    os.chdir(os.sep)  # the caller may delete the folder it was in, and imports would then fail
    gc.set_threshold(100_000, 50, 50)
    for line in questions:
        channel.say(_reply(*json.loads(line)))
    os._exit(0)


def _end_with(parent: int) -> None:
    """Between questions the closed pipe ends the worker; this does so in the middle of one."""
    # A launcher, such as a wrapper script, may stand between the two.
    first = os.getppid()
    while os.getppid() == first and (first == parent or _is_alive(parent)):
        time.sleep(0.2)
    os._exit(0)


def _is_alive(process: int) -> bool:
    try:
        os.name == "posix" and os.kill(process, 0)  # type: ignore[func-returns-value]
    except OSError:
        return False
    return True


def _reply(function: str, arguments: list[object]) -> str:
    module, _, name = function.partition(".")
    try:
        called = getattr(sys.modules[f"{__package__}.{module}"], name)
        kinds = map(type_hints(called).get, inspect.signature(called).parameters)
        answer = called(*map(decoded, kinds, arguments))
        return json.dumps({"answer": answer}, default=vars)
    except Exception as error:
        kind, message = type(error).__name__, str(error)
        if RELAYED_ERRORS.get(kind) is not type(error):
            debug = os.environ.get("CKPTDIFF_DEBUG")
            detail = traceback.format_exc() if debug else f"{kind}: {one_line(error)}"
            what = "ran out of memory" if isinstance(error, MemoryError) else f"failed ({detail})"
            kind = "BackendBroke"
            message = f"asking transformers {what}; this says nothing about the model"
        return json.dumps({"error": kind, "message": message})


def prepare(module: str) -> None:
    gc.disable()  # these imports make no garbage, and looking for it costs a fifth of their time
    try:
        if module != "serve":
            importlib.import_module(f"{__package__}.hooks").quiet_and_offline()
        importlib.import_module(f"{__package__}.{module}")
    except Exception as error:
        if module == "adapter":  # PEFT is optional
            raise Unavailable(f"peft cannot be imported: {one_line(error)}") from error
        raise BackendBroke(f"transformers cannot be imported: {one_line(error)}") from error
    finally:
        gc.freeze()
        gc.enable()
