from __future__ import annotations

from dataclasses import replace

from ckptdiff.comparison.settings import differences_in, of_processors, of_tokenizers
from ckptdiff.core.names import listing
from ckptdiff.diagnosis import Case, Effects, Rule, advice
from ckptdiff.diagnosis.config_fix import in_words
from ckptdiff.diagnosis.needs import OWN_FOLDER, TRANSFORMERS, needs
from ckptdiff.loaders.harmless import chat_template
from ckptdiff.loaders.runs import is_numbered
from ckptdiff.loaders.side_files import CHAT_TEMPLATE

DIFFER = Rule(
    "run-files-differ",
    "warning",
    "A checkpoint's processor or chat template is not the one that its run saved.",
    "Many scripts write these only at the end, into the run's folder. A checkpoint that was given "
    "the base's files to make it load then prepares its input differently than training did.",
    "Copy the files from the run's folder, unless another run wrote those.",
)


@needs(TRANSFORMERS, OWN_FOLDER)
def check(case: Case) -> Effects:
    folder, own = case.checkpoint.folder, case.model
    if not (is_numbered(folder) and (run := folder.parent)):
        return
    saved = replace(own, folder=run, renders=False)
    found = list(of_processors(saved, own)) if own.has_processor and saved.has_processor else []
    templates = chat_template(own.folder), chat_template(run)
    if (
        all(templates)
        and templates[0] != templates[1]
        and own.has_tokenizer
        and saved.has_tokenizer
    ):
        both = of_tokenizers(saved, replace(own, renders=False))
        found += [each for each in differences_in(both) if each.file == CHAT_TEMPLATE]
    if apart := differences_in(found):
        files = list(dict.fromkeys(each.file for each in apart))
        yield DIFFER.found(
            f"Unlike in its run's folder, {run.path}, {in_words(apart)}.",
            advice(f"unless another run wrote it, copy {listing(files)} from {run.path}"),
            fields=[each.field for each in apart],
            about_files=files,
        )
