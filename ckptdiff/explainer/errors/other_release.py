"""Errors of a reader that expects other forms, fields or entries than the writer left."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckptdiff.core.findings import Finding
from ckptdiff.diagnosis import Rule, advice, undecided
from ckptdiff.explainer.question import Question
from ckptdiff.loaders.side_files import ADAPTER_CONFIG, CHAT_TEMPLATE, json_object

NEWER = Rule(
    "reader-too-old",
    "error",
    "The files were written by a newer release than the one that reads them.",
    "It stops at a field, a model type or a form of the tokenizer that it does not know, or does "
    "not look where the newer one puts things. Servers bring their own copies of these libraries.",
    "Upgrade the reader. `repair --python` rewrites the side files for transformers 4.57.",
)
ENTRY = Rule(
    "state-entry-missing",
    "error",
    "A resume raised KeyError for an entry of the saved state.",
    "Releases of Accelerate, Lightning and DeepSpeed add entries that their older files lack.",
    "Resume with the release that saved it, or load the weights alone.",
)

_NO_ENTRY = (
    r"in _?(?:load_state|load_(?:from_)?checkpoint|restore_\w{1,40}|load_state_dict"
    r"|resume\w{0,40})\b(?:(?!File ).){0,400}?KeyError: .([\w-]{1,80})['\"]"
)
_FIELD = (
    r"(?:Config|Tokenizer\w{0,8}|Processor|Arguments|State|__init__\(\))[\w.()]{0,20} got an "
    r"unexpected keyword argument .(\w{1,80})|unknown (?:field|variant) .(\w{1,80})"
)
# The wording, the cause, and the library to upgrade.
_KINDS = (
    (
        r"did not match any variant of untagged enum \w+",
        "tokenizer.json has a form that the reader's tokenizers library does not know, such as "
        "merges stored as pairs",
        "tokenizers",
    ),
    (
        r"Tokenizer class \w{1,80}Backend does not exist",
        "tokenizer_config.json names a class of transformers 5, which 4 does not have",
        "transformers",
    ),
    (
        r"Non-consecutive added token",
        "added_tokens.json lists tokens that are in the vocabulary already, as transformers writes "
        "it since 4.34, and older releases refuse that",
        "transformers",
    ),
    (
        r"has model type .[\w-]+. but Transformers does not recognize"
        r"|CONFIG_MAPPING\[.{0,400}?KeyError",
        "config.json has a model_type that the reader's transformers does not know",
        "transformers",
    ),
    (
        r"rope_scaling. must be a dictionary with",
        "config.json has a kind of rope_scaling that the reader's transformers does not know",
        "transformers",
    ),
)
_WHILE_LOADING = r"in (?:from_(?:pretrained|dict|json\w*|peft_type|file)|load_from_json)\b"
_NO_TEMPLATE = (
    r"(?i)template not found|chat_template is not set|no chat template|default chat template is no"
)


def explain(question: Question) -> Iterator[Finding]:
    folder = question.checkpoint.folder if question.checkpoint else None
    files = folder.files if folder else {}
    for wording, cause, library in _KINDS:
        if match := question.last(wording):
            yield _newer(question, match, cause, library)
            return
    if match := question.last(_FIELD):
        field = match[1] or match[2]
        settings = (name for name in files if name.endswith(("config.json", "state.json")))
        holder = next((name for name in settings if _has(json_object(files[name]), field)), None)
        if holder or (not folder and question.last(_WHILE_LOADING)):
            cause = f"{holder or 'A file'} has the field {field}, which the reader does not know"
            of_peft = holder == ADAPTER_CONFIG or question.last("LoraConfig|peft")
            yield _newer(question, match, cause, "peft" if of_peft else "the library")
    elif (match := question.last(_NO_TEMPLATE)) and CHAT_TEMPLATE in files:
        cause = (
            f"The template is in {CHAT_TEMPLATE}, where newer releases put it, and the reader "
            "looks only in tokenizer_config.json"
        )
        yield _newer(question, match, cause, "its transformers")
    elif match := question.last(r"Tokenizer class (\w{1,80}) does not exist"):
        question.observed.append(f"The loader has no class {match[1]}.")
        possibilities = {
            "the model brings its own code": "read that, and pass trust_remote_code=True",
            "it is misspelled, as the old LLaMATokenizer is": "correct tokenizer_class",
            "neither": "upgrade transformers",
        }
        message = f"tokenizer_config.json names {match[1]}, which that transformers does not have."
        yield NEWER.found(message, undecided(possibilities), from_wording=True).finding
    elif match := question.last(_NO_ENTRY):
        question.observed.append(f"The resume looks for the entry {match[1]}.")
        yield ENTRY.found(
            f"The saved state has no entry {match[1]}, which this loader asks for. Another release "
            "or another script wrote it, or only the weights were saved.",
            advice("resume with the release that saved it, or load the weights alone"),
            from_wording=True,
        ).finding


def _has(content: object, word: str) -> bool:
    if isinstance(content, dict):
        return word in content or any(_has(value, word) for value in content.values())
    return content == word


def _newer(question: Question, match: re.Match[str], cause: str, library: str) -> Finding:
    question.observed.append(f'The error says: "{match[0][-120:]}".')
    return NEWER.found(
        f"{cause}. It was most likely saved by a newer release.",
        advice(f"upgrade {library} in the program that reads it, or save it with that release"),
        from_wording=True,
    ).finding
