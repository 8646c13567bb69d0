"""Small files that their writer always leaves, and that ckptdiff itself can do without."""

from __future__ import annotations

from ckptdiff.core.releases import release_of
from ckptdiff.diagnosis import Case, Diagnosis, Effects, advice
from ckptdiff.diagnosis.damage import FILE_MISSING
from ckptdiff.diagnosis.needs import MAIN_MODEL, OWN_FOLDER, needs
from ckptdiff.loaders.partitions.zero import LATEST
from ckptdiff.loaders.side_files import CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG


@needs(OWN_FOLDER, MAIN_MODEL)
def check(case: Case) -> Effects:
    checkpoint = case.checkpoint
    folder, files = checkpoint.folder, checkpoint.folder.files
    if folder.published or checkpoint.only_members:
        return
    # Trainer around a module of your own writes no config; with no MODEL, shapes-unchecked says it.
    model_folder = not checkpoint.format.resumed_by or GENERATION_CONFIG in files
    plain = checkpoint.keeps_layout and model_folder and not case.is_adapter
    if plain and case.reference and CONFIG not in (*files, *folder.broken_links):
        effect = "from_pretrained raises unless it is given a config."
        yield _absent(
            CONFIG,
            effect,
            "copy the one that it was saved with, or have repair write the --against model's",
        )
    # Under Trainer, the resume's own check reports it.
    tagged = checkpoint.format.has_engine and case.training.writer is None
    if tagged and LATEST not in files and not any(name.endswith("_states.pt") for name in files):
        effect = "zero_to_fp32.py and load_checkpoint find no save unless they are given its tag."
        yield _absent(LATEST, effect, "write the name of the save's folder into that file")
    if TOKENIZER in files and TOKENIZER_CONFIG not in files and _is_recent(case):
        effect = "AutoTokenizer then guesses the class and the special tokens."
        yield _absent(TOKENIZER_CONFIG, effect, "copy it from where the tokenizer was saved")


def _is_recent(case: Case) -> bool:
    """Copies of old published models lack that file, and their tokenizers need none."""
    release = release_of((case.checkpoint.config or {}).get("transformers_version"))
    return bool(case.training.writer) or case.is_adapter or release >= (4, 50)


def _absent(name: str, effect: str, remedy: str) -> Diagnosis:
    message = f"The folder has no {name}. {effect}"
    return FILE_MISSING.found(message, advice(remedy), severity="warning", about_files=[name])
