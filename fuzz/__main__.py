"""python -m fuzz TARGET [libFuzzer's flags]. The corpus and any crash go to build/fuzz/TARGET."""

import contextlib
import os
import random
import sys
from pathlib import Path

import atheris

os.environ["HF_HUB_OFFLINE"] = "1"  # an adapter's config may name any base

with atheris.instrument_imports(include=["ckptdiff"]):
    import ckptdiff
    from fuzz.targets import TARGETS

    ckptdiff.rules()  # imports every check

name, *flags = sys.argv[1:] or [""]
if name not in TARGETS:
    sys.exit(f"choose a target: {', '.join(TARGETS)}")
target = TARGETS[name]
corpus = Path("build/fuzz", name, "corpus")
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(target.seeds()):
    (corpus / f"seed-{number}").write_bytes(seed)
    target.run(seed)  # so that imports count against no input's time
limits = [
    "-max_total_time=600",
    "-max_len=16384",
    "-timeout=25",
    "-rss_limit_mb=1500",
    f"-artifact_prefix={corpus.parent}/",
]


def mutate(data, most, seed):
    chance = random.Random(seed)
    if target.mutate and chance.random() < 0.6:
        with contextlib.suppress(ValueError, IndexError, RecursionError):  # no longer well-formed
            return target.mutate(data, chance)[:most]
    return atheris.Mutate(data, most)


atheris.Setup([sys.argv[0], *limits, *flags, str(corpus)], target.run, custom_mutator=mutate)
atheris.Fuzz()
