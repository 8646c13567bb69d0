"""Errors of a program that looks for a file which the folder does not have."""

from __future__ import annotations

from collections.abc import Iterator

from ckptdiff.core.findings import Finding
from ckptdiff.diagnosis import Rule, advice
from ckptdiff.explainer.question import Question
from ckptdiff.loaders.side_files import ADAPTER_CONFIG, CHAT_TEMPLATE, CONFIG

ABSENT = Rule(
    "file-not-found",
    "error",
    "A program looks for a file that the folder does not have.",
    "Often the folder is an adapter and the program wants a whole model, or the reverse; or the "
    "tokenizer was saved in only one of its two forms.",
    "The finding says which of these fits.",
)

_OF_A_LOADER = r"from_pretrained|convert[\w-]*\.py|vllm|ollama"
_NO_FILE = (
    r"(?i)(?:not appear to have a file named|no file named|can.?t find|could not (?:find|locate)"
    r"|cannot find|No such file or directory:?|File not found:?)[^.]{0,40}?\S{0,300}?"
    r"\b((?:adapter_|preprocessor_|tokenizer_)?config\.json|tokenizer\.(?:model|json)|vocab\.\w+)"
)
# transformers does not name these files when they are absent.
_IMPLIED = {
    CONFIG: r"Should have a .?model_type.? key",
    "tokenizer.json": r"Couldn.t instantiate the backend tokenizer|Can.t load tokenizer for",
    CHAT_TEMPLATE: r"tokenizer\.chat_template is not set",
}


def explain(question: Question) -> Iterator[Finding]:
    folder = question.checkpoint.folder if question.checkpoint else None
    files = set(folder.files if folder else ())
    name = next((name for name, said in _IMPLIED.items() if folder and question.last(said)), None)
    if name is None and (match := question.last(_NO_FILE)):
        name = match[1]
        # A script has files of its own under these names.
        of_a_model = f"{folder.name}/{name}" in match[0] if folder else question.last(_OF_A_LOADER)
        if "no such file" in match[0].lower() and not of_a_model:
            return
    if name and name not in files:
        question.observed.append(f"The program looks for {name}.")
        cause, remedy = _why_absent(name, files)
        yield ABSENT.found(cause, advice(remedy), from_wording=True).finding


def _why_absent(name: str, files: set[str]) -> tuple[str, str]:
    if name == CONFIG and (ADAPTER_CONFIG in files or not files):
        return (
            f"It wants a whole model, and the folder is {'' if files else 'most likely '}an "
            "adapter, which has no config.json.",
            "merge it with ckptdiff repair --merge-adapter, or give the base model and the adapter",
        )
    if name == ADAPTER_CONFIG and CONFIG in files:
        return "It wants an adapter, and the folder is a whole model.", "load it as a model"
    if name == ADAPTER_CONFIG:
        return (
            "It wants an adapter, and there is none at that path.",
            "check the path: the adapter may be in a checkpoint-N below it, or it is a whole model",
        )
    if name.startswith(("tokenizer.model", "vocab")) and "tokenizer.json" in files:
        return (
            f"The tokenizer was saved as tokenizer.json alone, and the program reads only {name}.",
            f"copy {name} from the base model, if that has one; if not, upgrade the program",
        )
    return (
        f"The folder has no {name}.",
        f"take {name} from the model that it was trained from; with that as --against, verify and "
        "explain name the repair",
    )
