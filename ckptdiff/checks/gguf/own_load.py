from __future__ import annotations

import re

from ckptdiff.backends import Unavailable, llama_cpp
from ckptdiff.core import formats
from ckptdiff.diagnosis import Case, Effects, Known, Rule, Skipped, advice
from ckptdiff.diagnosis.needs import INTACT_WEIGHTS, needs, stored_as
from ckptdiff.diagnosis.shared_rules import export_again

REFUSED = Rule(
    "gguf-refused",
    "error",
    "llama.cpp's own load refuses the GGUF.",
    "It is tried if llama.cpp's programs are on PATH, and the finding has its reason and its "
    "build. An architecture, a pre-tokenizer or a type that it does not know may be newer than "
    "that build.",
    "Upgrade llama.cpp, or convert the model again.",
)


@needs(stored_as(formats.GGUF), INTACT_WEIGHTS)
def check(case: Case) -> Effects:
    if case.checkpoint.not_a_model or case.checkpoint.model_type == "clip":
        return
    try:
        loaded = llama_cpp.load(case.local_path)
    except Unavailable as reason:
        yield Skipped("llama.cpp's own load", str(reason))
        return
    if loaded.refusal is None:
        yield Known(notices=[f"{loaded.build} loads it"])
    elif case.known.has_errors:  # an earlier finding has the cause
        yield Known(notices=[f"{loaded.build} refuses it: {loaded.refusal}"])
    else:
        may_be_new = re.search("unknown|invalid ggml type", loaded.refusal)
        yield REFUSED.found(
            f"{loaded.build} refuses it: {loaded.refusal}.",
            advice("if the converter was newer than that build, upgrade llama.cpp")
            if may_be_new
            else export_again(case),
            build=loaded.build,
        )
