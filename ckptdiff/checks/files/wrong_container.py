from __future__ import annotations

from dataclasses import replace

from ckptdiff.core.checkpoint import WeightFile
from ckptdiff.core.names import listing
from ckptdiff.diagnosis import Case, Effects, Rule, advice, lossless
from ckptdiff.diagnosis.needs import INTACT_WEIGHTS, needs
from ckptdiff.loaders.state_dicts import parts_of

WRONG = Rule(
    "container-mismatch",
    "error",
    "A weight file of a model folder is not in the form that its name promises.",
    "from_pretrained goes by the name: model.safetensors must be safetensors, and "
    "pytorch_model.bin a flat state dict. With the weights nested under a key it finds none, and "
    "does not raise.",
    "repair rewrites the file. If it also holds an optimizer or a second model, which that would "
    "drop, give repair the file itself instead of the folder.",
)


@needs(INTACT_WEIGHTS)
def check(case: Case) -> Effects:
    part = case.draft.source
    if not case.checkpoint.keeps_layout:
        return
    wrong = [(file, problem) for file in part.files if (problem := _problem(file))]
    if not wrong:
        return
    file, problem = wrong[0]
    message = f"{file.source.name} {problem}, so from_pretrained does not get its weights."
    if others := [name for file, _ in wrong for name in parts_of(file) if name != "model"]:
        remedy = f"repair the file itself, with --against; that leaves out its {listing(others)}"
        yield WRONG.found(message, advice(remedy), blocks_repair=True)
    else:
        names = tuple(file.source.name for file, _ in wrong)
        fixed = replace(case.draft, rewritten=(*case.draft.rewritten, *names))
        yield WRONG.found(
            message,
            lossless("rewrite the file in the right form", "it holds one model, which is kept"),
            fixed=fixed,
        )


def _problem(file: WeightFile) -> str | None:
    if file.source.name.endswith(".safetensors") != (file.container == "safetensors"):
        return f"is really a {file.container} file"
    if not isinstance(file.root, dict):
        return "holds a pickled object instead of a state dict"
    model = parts_of(file).get("model")
    if file.container == "torch" and model and model.tensors:
        keys = [key for key, value in file.root.items() if isinstance(value, dict)]
        if not any(model.tensors.get(key) is value for key, value in file.root.items()):
            return f"has its state dict nested under a key ({listing(list(map(str, keys)))})"
    return None
