"""One accident to one fine-tune, and the promises that ckptdiff must keep about it."""

import re
import shlex
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from random import Random
from shutil import copytree
from typing import Any

import ckptdiff
from ckptdiff.cli.main import run
from fixtures import libraries, small_files
from trials.folders import libraries as of_libraries
from trials.folders import small_files as of_small_files
from trials.folders.small_files import CKPT, Accident
from trials.library import brief
from trials.runner import Record, inside, quietly

ACCIDENTS = of_small_files.ACCIDENTS | of_libraries.ACCIDENTS
CASES = [(name, model) for name, accident in ACCIDENTS.items() for model in accident.models]
_DECODERS = ("LlamaForCausalLM", "MixtralForCausalLM")


def can_run(number: int) -> bool:
    package = of_libraries.NEEDS.get(CASES[number % len(CASES)][1])
    return package is None or find_spec(package) is not None


def _model(kind: str, random: Random) -> tuple[Callable[[Path, Path], None], Callable[..., Any]]:
    if not kind.startswith("chat"):
        writers = libraries if kind in of_libraries.NEEDS else small_files
        return getattr(writers, f"write_{kind}"), getattr(writers, f"use_{kind}")
    write = partial(
        small_files.write_chat,
        class_name=random.choice(_DECODERS),
        template=random.choice(list(small_files.TEMPLATES)),
        adds_tokens="added" in kind,
    )
    return write, small_files.use_chat


def run_folder(seed: int, number: int) -> Record:
    name, kind = CASES[number % len(CASES)]
    write, use = _model(kind, Random(f"folder {seed} {number}"))

    def outcome(folder: Path | str) -> Any:
        try:
            return use(folder)
        except Exception as error:
            return brief(error)

    with quietly(), tempfile.TemporaryDirectory() as scratch, inside(Path(scratch)):
        write(Path("base"), Path("trained"))
        copytree("trained", CKPT)
        ACCIDENTS[name].happen()
        broken = list(_broken_promises(ACCIDENTS[name], use("trained"), outcome, kind))
    kind_of_trial = f"folder: {name}"
    facts = {"number": number, "kind": kind_of_trial, "subject": kind}
    return facts | {"right": not broken, "said": broken}


def _broken_promises(
    accident: Accident, trained: Any, outcome: Callable[[Any], Any], kind: str
) -> Iterator[str]:
    harmed = outcome(CKPT) != trained
    if harmed != bool(accident.rule):
        yield f"the libraries show {'' if harmed else 'no '}harm, against expectation"
    with suppress(ckptdiff.CkptdiffError):  # it refuses a damaged side
        compared = ckptdiff.compare(CKPT, "trained", strict=True)
        # It pairs names whatever their wrapper or class, and does not convert a LoRA's spelling.
        unseen = ("wrapper-prefix", "competing-weights", "class-mismatch")
        by_values = accident.rule in unseen or kind == "lora"
        if compared.ok == harmed and not by_values:
            yield f"compare --strict: {compared}"
    for against in (None, "base"):
        result = ckptdiff.verify(CKPT, against)
        rules = [finding.rule for finding in result.findings if finding.severity != "note"]
        if rules and not harmed:
            yield f"a false alarm: {rules}"
        if harmed and (against or accident.shows_alone) and accident.rule not in rules:
            yield f"against {against}: {rules}"
        for line in re.findall(r"^Next +ckptdiff (.*)", str(result), re.MULTILINE):
            if (code := run(shlex.split(line, comments=True))) not in (0, 1):
                yield f"exit {code} from {line}"
        repair = ckptdiff.repair(
            CKPT, f"out-{against}" + ".safetensors" * (kind == "lora"), against
        )
        left = [f for f in repair.findings if f.severity != "note"]
        claims = repair.applied and all(f.rule == "repair-unconfirmed" for f in left)
        if repair.ok and (claims or not harmed) and outcome(repair.output) != trained:
            yield f"a wrong repair, against {against}: {[f.rule for f in repair.applied]}"
        elif claims and not ckptdiff.verify(repair.output, against).ok:
            yield f"verify disagrees with the repair, against {against}"
