"""The few calls that every library's saves and loads pass through."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from . import pretrained
from .events import Events, is_own_class, key_of, path_of, where
from .loads import Loads
from .patching import Patches
from .resumes import counters_of_averages, first_step
from .saves import Saves
from .states import Contents, address, contents_of, identity, is_module, is_tensor, shapes_of
from .unsaved import users_variables

Function = Callable[..., Any]
_MOST_FILES = 16
# Calls that write several files, or write through a buffer, and the argument that has their path.
_SAVERS = {
    "transformers.modeling_utils": ("PreTrainedModel", "save_pretrained", 1, "save_directory"),
    "diffusers.models.modeling_utils": ("ModelMixin", "save_pretrained", 1, "save_directory"),
    "peft.peft_model": ("PeftModel", "save_pretrained", 1, "save_directory"),
    "accelerate.accelerator": ("Accelerator", "save_state", 1, "output_dir"),
    "lightning_fabric.plugins.io.torch_io": ("TorchCheckpointIO", "save_checkpoint", 2, "path"),
    "lightning.fabric.plugins.io.torch_io": ("TorchCheckpointIO", "save_checkpoint", 2, "path"),
}


def _argument(args: tuple[Any, ...], kwargs: Mapping[str, Any], place: int, name: str) -> Any:
    return args[place] if len(args) > place else kwargs.get(name)


class Observer:
    def __init__(self, folder: str) -> None:
        self._events = Events(folder)
        self._loads = Loads(self._events)
        self._saves = Saves(self._events, self._loads)
        self._thread = threading.local()
        self._files: list[Contents] = []  # read since the last step
        self._schedulers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stepped: set[int] | None = (
            None  # the optimizers since the last load, if there was one
        )
        self._undo: list[Callable[[], object]] = []
        installers: dict[str, Callable[[ModuleType], None]] = {
            "torch": self._on_torch,
            "torch._dynamo": self._on_dynamo,
            "safetensors.torch": self._on_safetensors,
            "torch.distributed.checkpoint": self._on_distributed,
            **dict.fromkeys(_SAVERS, self._on_library),
        }
        self._patches = Patches({name: self._guarded(each) for name, each in installers.items()})

    def start(self) -> None:
        self._events.emit("start")
        self._patches.start()
        atexit.register(self._finish)

    def stop(self) -> None:
        atexit.unregister(self._finish)
        self._finish()
        self._events.is_open = False
        self._loads.first_use.turn_off()
        self._patches.stop()
        while self._undo:
            self._undo.pop()()

    def _finish(self) -> None:
        with self._events.measuring():
            self._loads.finish()

    def _guarded(self, install: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
        def guarded(module: ModuleType) -> None:
            with self._events.measuring():
                install(module)

        return guarded

    def _on_torch(self, torch: Any) -> None:
        patches, schedules = self._patches, torch.optim.lr_scheduler
        patches.functions(
            torch, {"save": partial(self._save, "f"), "load": partial(self._read, "f")}
        )
        patches.method(torch.nn.Module, "state_dict", self._state_dict)
        patches.method(torch.nn.Module, "load_state_dict", self._load_state_dict)
        patches.method(torch.nn.Module, "eval", partial(self._eval, torch.compiler.is_compiling))
        for kind in (schedules.LRScheduler, schedules.ReduceLROnPlateau):
            patches.method(kind, "__init__", self._new_scheduler)
        register = sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook
        self._undo.append(register(partial(self._step, torch.compiler.is_compiling)).remove)
        self._events.emit("torch")

    def _on_dynamo(self, dynamo: Any) -> None:
        turn_off, callbacks = self._loads.before_compiling, dynamo.callback_handler
        if dynamo.convert_frame.FRAME_COUNTER:
            turn_off()
        callbacks.register_start_callback(turn_off)
        self._undo.append(
            lambda: (
                turn_off in callbacks.start_callbacks and callbacks.remove_start_callback(turn_off)
            )
        )

    def _on_safetensors(self, module: ModuleType) -> None:
        save, read = partial(self._save, "filename"), partial(self._read, "filename")
        self._patches.functions(module, {"save_file": save, "load_file": read})

    def _on_distributed(self, module: ModuleType) -> None:
        self._patches.functions(module, {"save": self._save_shards, "load": self._read_shards})

    def _on_library(self, module: ModuleType) -> None:
        class_name, method, place, name = _SAVERS[module.__name__]
        kind = getattr(module, class_name)
        self._patches.method(kind, method, partial(self._save_as_one, place, name))
        if class_name in ("PreTrainedModel", "ModelMixin"):
            self._patches.method(kind, "from_pretrained", self._from_pretrained)
        self._patches.method(kind, "load_state", self._load_state)

    @property
    def _is_inside(self) -> bool:
        """Whether this call is a part of a load that is being watched, or the observer's own."""
        return self._events.is_busy or getattr(self._thread, "is_loading", False)

    def _loading(self, call: Callable[[], Any], facts: Callable[[], Mapping[str, object]]) -> Any:
        """A load that raises is reported only if the command then fails."""
        self._thread.is_loading = True
        try:
            return call()
        except Exception as error:
            with self._events.measuring():
                text = f"{type(error).__name__}: {error}"
                self._events.emit("raised", where=where(), error=text[:200_000], **facts())
            raise
        finally:
            self._thread.is_loading = False

    def _state_dict(self, original: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("destination") is None and not (args or self._is_inside):
            with self._events.measuring():
                self._saves.note(module)
        return original(module, *args, **kwargs)

    def _eval(self, is_compiling: Callable[[], bool], original: Function, module: Any) -> Any:
        if not is_compiling():
            self._loads.evaluated(module)
        return original(module)

    def _new_scheduler(
        self, original: Function, scheduler: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        original(scheduler, *args, **kwargs)
        with self._events.measuring():
            self._schedulers.add(scheduler)

    def _save(self, name: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not self._events.is_busy:
            with self._events.measuring():
                saved = args[0] if args else kwargs.get("obj", kwargs.get("tensors"))
                self._saves.wrote(saved, _argument(args, kwargs, 1, name))
        return result

    def _save_as_one(
        self, place: int, name: str, original: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._saves.as_one() as named:
            result = original(*args, **kwargs)
            # Accelerate may choose the folder itself, and returns it.
            named(
                result
                if isinstance(result, (str, os.PathLike))
                else _argument(args, kwargs, place, name)
            )
        return result

    def _save_shards(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        with self._saves.as_one() as named:
            result = original(*args, **kwargs)
            named(kwargs.get("checkpoint_id") or _argument(args, kwargs, 1, "storage_writer"), True)
        return result

    def _read(self, name: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return original(*args, **kwargs)
        file = _argument(args, kwargs, 0, name)
        result = self._loading(partial(original, *args, **kwargs), lambda: {"path": path_of(file)})
        with self._events.measuring():
            self._remember(result, file)
        return result

    def _read_shards(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return original(*args, **kwargs)
        place = kwargs.get("checkpoint_id") or kwargs.get("storage_reader")
        result = self._loading(partial(original, *args, **kwargs), lambda: {"path": path_of(place)})
        with self._events.measuring():
            # It fills the tensors that it is given, which may be the model's own.
            self._events.emit("read", path=path_of(place), where=where())
            self._files.append(Contents(path_of(place), where(), was_used=True))
        return result

    def _remember(self, value: object, file: object) -> None:
        if isinstance(value, (dict, list, tuple)) and (path := path_of(file)):
            contents = contents_of(value, path, where())
            self._files = [*self._files[-_MOST_FILES:], contents]
            if contents.weights:
                self._stepped = set()
            if contents.optimizers:
                self._events.emit("read", path=path, where=contents.where)
        elif is_module(value) and (path := path_of(file)):
            whole = Contents(path, where(), key_of(path), was_used=True)
            self._saves.parent, self._stepped = whole.key, set()
            self._loads.add(value, whole, set(), {}, set(), call="torch.load")

    def _file_of(self, state: Mapping[str, Any]) -> Contents | None:
        """By its tensors; if they were cast on the way, by their names."""
        places = {address(each) for each in state.values() if is_tensor(each)}
        found = next((f for f in reversed(self._files) if f.addresses & places), None)
        ends = {f".{name}"[-24:] for name in list(state)[:4]}
        alike = (
            f for f in reversed(self._files) if any(f".{n}".endswith(tuple(ends)) for n in f.names)
        )
        found = found or next(alike, None)
        if found and not found.key:
            found.key = key_of(found.path)
        return found

    def _load_state_dict(self, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = _argument(args, kwargs, 0, "state_dict")
        call = partial(original, model, *args, **kwargs)
        if self._is_inside or not isinstance(state, Mapping):
            return call()
        before: set[tuple[int, int]] = set()
        with self._events.measuring():
            before = set(map(identity, model.parameters() if self._files else ()))

        def facts() -> dict[str, object]:
            file = self._file_of(state)
            own = {
                **dict(model.named_buffers()),
                **dict(model.named_parameters(remove_duplicate=False)),
            }
            return {
                "path": file and file.path,
                "stored": shapes_of(state),
                "shapes": shapes_of(own),
            }

        result = self._loading(call, facts)
        with self._events.measuring():
            self._thread.loads = getattr(self._thread, "loads", 0) + 1
            self._loaded(model, state, result, before)
        return result

    def _loaded(
        self, model: Any, state: Mapping[str, Any], result: Any, before: set[tuple[int, int]]
    ) -> None:
        missing, unexpected = map(set, result)
        file = self._file_of(state) if self._files else None
        is_a_trial = any(is_tensor(each) and each.is_meta for each in state.values())
        # A copy from memory that fits, as for a target network, may come at every step.
        if is_a_trial or not (file or missing or unexpected):
            return
        places = {name: address(each) if is_tensor(each) else 0 for name, each in state.items()}
        own = {address(each) for each in (*model.parameters(), *model.buffers())} - {0}
        if state and own.issuperset(places.values()) and not (file and file.addresses & own):
            return  # its own state_dict, which a filter may have left as it was
        if file:
            file.was_used = True
            file.taken |= {p for name, p in places.items() if p and name not in unexpected}
            self._saves.parent = file.key
        left_over = {name: places.get(name, 0) for name in result[1]}
        stored = shapes_of(state) if missing or unexpected else {}
        self._stepped = set()
        self._loads.add(
            model,
            file,
            missing,
            left_over,
            before,
            call="load_state_dict",
            stored=stored,
            inner=[
                n
                for n in left_over
                if isinstance(v := state.get(n), Mapping) and any(map(is_tensor, v.values()))
            ],
        )

    def _from_pretrained(self, original: Function, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = _argument(args, kwargs, 0, "pretrained_model_name_or_path")
        if self._is_inside or name is None:
            return original(kind, *args, **kwargs)

        def facts() -> dict[str, object]:
            path = pretrained.folder_of(name, kwargs) or str(name)
            return {"path": path, "overrides": pretrained.overrides(kwargs)}

        call = partial(original, kind, *args, **kwargs | {"output_loading_info": True})
        result = self._loading(call, facts)
        model, report = result if isinstance(result, tuple) else (result, {})
        with self._events.measuring():
            self._thread.loads = getattr(self._thread, "loads", 0) + 1
            folder = pretrained.folder_of(name, kwargs)
            key = next(map(key_of, pretrained.weight_files(folder)), None)
            file = Contents(
                folder if os.path.isdir(name) else str(name), where(), key, was_used=True
            )
            reshaped = [
                k if isinstance(k, str) else k[0] for k in report.get("mismatched_keys", ())
            ]
            self._saves.parent, self._stepped = key, set()
            own = dict(model.named_parameters()) if is_own_class(kind) else {}
            tied = pretrained.tied_parameters(model)
            self._loads.add(
                model,
                file,
                {*report.get("missing_keys", ()), *reshaped},
                dict.fromkeys(sorted(report.get("unexpected_keys", ())), -1),
                set(),
                call="from_pretrained",
                reshaped=reshaped,
                body=getattr(model, "base_model_prefix", ""),
                overrides=pretrained.overrides(kwargs),
                overwritten=pretrained.overwritten(own, folder, kwargs),
                tied=pretrained.overwritten(tied, folder, kwargs, pretrained.A_CAST),
                ignored=pretrained.ignored_rope(model),
            )
        return result if kwargs.get("output_loading_info") else model

    def _load_state(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        before = getattr(self._thread, "loads", 0)
        result = original(*args, **kwargs)
        with self._events.measuring():
            folder = path_of(_argument(args, kwargs, 1, "input_dir"))
            is_unused = getattr(self._thread, "loads", 0) == before and pretrained.weight_files(
                folder
            )
            self._events.emit("read", path=folder, where=where(), took_nothing=bool(is_unused))
        return result

    def _step(self, is_compiling: Callable[[], bool], optimizer: Any, *_: object) -> None:
        """It stays, as torch cannot remove it while it runs, and costs two comparisons."""
        if is_compiling():
            return
        self._saves.steps[id(optimizer)] = self._saves.steps.get(id(optimizer), 0) + 1
        if self._stepped is None:
            return
        if id(optimizer) in self._stepped:  # every optimizer has had its turn
            with self._events.measuring():
                self._events.emit("second_step", averages=counters_of_averages(users_variables()))
            self._stepped, self._files, self._loads.since_a_step = None, [], []
            return
        self._stepped.add(id(optimizer))
        with self._events.measuring():
            self._loads.last_chance(by_forward=False)
            facts = first_step(optimizer, self._loads.since_a_step, self._files, self._schedulers)
            self._events.emit("step", where=where(), **facts)
