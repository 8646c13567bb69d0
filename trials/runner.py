"""Sets one scene, and runs its trials."""

import contextlib
import gc
import io
import logging
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from random import Random
from typing import Any

from trials import modules_of
from trials.harm import harm_to_save
from trials.plan import Plan
from trials.promises import Judge, check_callback
from trials.saves import Save, save_of
from trials.scene import CannotHappen, Scene

ACCIDENTS = modules_of("trials.accidents")
Record = dict[str, Any]


@contextlib.contextmanager
def inside(folder: Path) -> Iterator[None]:
    previous = Path.cwd()
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(previous)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The libraries have much to say about damaged saves."""
    logging.disable(logging.INFO)
    sink = io.StringIO()
    with contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            logging.disable(logging.NOTSET)


def stage(save: Save, folder: Path, count: int, random: Random) -> dict[str, str]:
    """Copies the save to `folder` and lets accidents happen, drawing again until they can."""
    while True:
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(save.job.new, folder)
        scene = Scene(folder, save.job.old, random)
        names = sorted(random.sample(list(ACCIDENTS), count), key=lambda n: ACCIDENTS[n].ORDER)
        with contextlib.suppress(CannotHappen):
            return {name: ACCIDENTS[name].happen(scene) for name in names}


def run_scene(plan: Plan, cache: Path, keep: Path | None = None) -> list[Record]:
    # Trainer and Accelerate collect garbage, which is slow while it has the libraries to walk.
    gc.collect()
    gc.freeze()
    with quietly(), tempfile.TemporaryDirectory() as scratch:
        save = save_of(cache, plan.workflow, plan.architecture)
        root, random = Path(scratch), Random(f"{plan.seed} {plan.number}")
        accidents = stage(save, root / "ckpt", plan.accidents, random)
        loaded, harm = save.trained, None
        if accidents:
            loaded = save.load(save.within(root / "ckpt"))
            harm = harm_to_save(save, loaded, save.within(root / "ckpt"))
        records = []
        for name, against in (("alone", None), ("against", str(save.job.base))):
            shutil.copytree(root / "ckpt", root / name / "ckpt")
            with inside(root / name):
                verdicts = Judge(save, save.within(Path("ckpt")), against, loaded, harm).judge()
                if not (accidents or against) and save.workflow.takes_callbacks:
                    check_callback(save, verdicts)
            facts = {"accidents": accidents, "against": against, "harm": harm and asdict(harm)}
            records.append(asdict(plan) | facts | asdict(verdicts))
        if keep:
            shutil.rmtree(keep / str(plan.number), ignore_errors=True)
            shutil.copytree(root, keep / str(plan.number))
    return records
