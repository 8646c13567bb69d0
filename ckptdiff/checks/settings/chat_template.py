from __future__ import annotations

import re
from functools import partial

from ckptdiff.backends.readings import Template
from ckptdiff.comparison.settings import Found
from ckptdiff.comparison.tokenizers import written_template_differences
from ckptdiff.core.files import Folder
from ckptdiff.core.findings import Fix
from ckptdiff.core.names import listing
from ckptdiff.diagnosis import (
    Case,
    Diagnosis,
    Draft,
    Effects,
    Known,
    Rule,
    Skipped,
    advice,
    lossless,
    undecided,
)
from ckptdiff.diagnosis.restoring import from_its_run
from ckptdiff.diagnosis.shared_rules import START_DOUBLED
from ckptdiff.diagnosis.token_values import kinship, tables_of
from ckptdiff.loaders.harmless import chat_template
from ckptdiff.loaders.side_files import CHAT_TEMPLATE, Changes
from ckptdiff.model import Model
from ckptdiff.storage.memory import MemoryFile

MISSING = Rule(
    "chat-template-missing",
    "warning",
    "MODEL has a chat template, and the folder's tokenizer has none.",
    "It has a file of its own, chat_template.jinja, which copies of `*.json` leave behind. "
    "apply_chat_template then raises, and some servers silently use a template of their own.",
    "repair copies MODEL's if the two tokenizers have the same tokens and the same end token. "
    "A template that the run saved elsewhere is taken first.",
)
INVALID = Rule(
    "chat-template-invalid",
    "error",
    "The chat template does not parse, ignores the messages or, with `--run`, fails on a chat.",
    "apply_chat_template raises, or gives the same text for every chat, as when a download left "
    "the server's answer in the file. It is a warning if the template itself turns the chat down, "
    "or reads other variables: it may be meant for other input. So is a text-only template on a "
    "model that takes images, and one that has lost MODEL's `add_generation_prompt`.",
    "If it is MODEL's cut short, or no template at all, repair takes MODEL's on the same terms as "
    "for a lost one. Otherwise correct it by hand.",
)

_PROMPT = "add_generation_prompt"
_OF_IMAGES = re.compile(r"image|img|vision|media", re.IGNORECASE)


def check(case: Case) -> Effects:
    own, theirs = case.side_files.tokenizer, case.side_files.model_tokenizer
    if own is None:
        return
    name = case.reference.name if case.reference else ""
    template, wanted = own.templates.get("default"), theirs and theirs.templates.get("default")
    if template and template.digest and "messages" not in template.variables:
        yield _without_messages(case, template)
        return
    for kind, each in own.templates.items():
        if each.refusal:
            which = "The chat template" + (f" {kind}" if kind != "default" else "")
            fix, fixed = advice("correct it by hand, or save the tokenizer again"), None
            if each is template and not each.digest:
                fix, fixed = _restored(case, fix) if _is_cut_short(case) else (fix, None)
            yield INVALID.found(
                f"{which} {'fails on a plain chat' if each.digest else 'does not parse'}: "
                f"{each.refusal}.{'' if each.on_purpose else ' apply_chat_template raises.'}",
                fix,
                severity="warning" if each.on_purpose else "error",
                fixed=fixed,
                error=each.refusal,
            )
    if wanted and not own.templates and _chats(case):
        fix, fixed = _restored(case, advice("save the template that it was trained with"))
        message = f"{name} has a chat template, and this tokenizer has none."
        yield MISSING.found(f"{message} apply_chat_template raises.", fix, fixed=fixed)
    if template is None or template.refusal:
        return
    if template.start_tokens > 1:
        yield START_DOUBLED.found(
            f"The chat template opens with {own.roles['bos_token']!r} twice.",
            advice("unless it was trained so, remove one"),
        )
    yield from _without_images(case)
    if wanted and wanted.digest != template.digest:
        yield from _without_prompt(case, name)
        yield Known(notices=[f"it has another chat template than {name}"])
    if template.rendered is None:
        yield Skipped(
            "the chat template's output", "only its syntax was checked; --run tries it on a chat"
        )


def _without_messages(case: Case, template: Template) -> Diagnosis:
    if template.variables:
        return INVALID.found(
            f"The chat template never reads the messages, only {listing(template.variables)}. "
            "apply_chat_template leaves the text of a chat out.",
            advice(
                "unless it is meant for other input, save the template that it was trained with"
            ),
            severity="warning",
        )
    text = chat_template(case.model.folder)
    start = f" ({text.strip()[:60]!r})" if isinstance(text, str) else ""
    fix, fixed = _restored(case, advice("download or copy the chat template again"))
    return INVALID.found(
        f"The chat template is a fixed text{start} that never reads the messages, so every chat "
        "becomes that text. A failed download may have left the server's answer in its place.",
        fix,
        fixed=fixed,
    )


def _is_cut_short(case: Case) -> bool:
    """Any other template that does not parse may be the fine-tune's own, with a slip in it."""
    model = case.reference
    ours, theirs = chat_template(case.model.folder), model and chat_template(model.folder)
    return isinstance(ours, str) and isinstance(theirs, str) and theirs.startswith(ours.rstrip())


def _of_templates(damaged: object, a: Model, b: Model) -> Found:
    """Going by the files, as neither tokenizer need load."""
    if isinstance(ours := chat_template(a.folder), str) and ours != damaged:
        yield from written_template_differences(a.environment, ours, chat_template(b.folder))


def _without_prompt(case: Case, name: str) -> Effects:
    model = case.reference
    ours, theirs = chat_template(case.model.folder), model and chat_template(model.folder)
    if isinstance(ours, str) and _PROMPT in str(theirs) and _PROMPT not in ours:
        yield INVALID.found(
            f"Unlike that of {name}, the chat template ignores {_PROMPT}. Unless it "
            "opens the answer by itself, the model goes on with the user's turn.",
            undecided(
                {
                    "it opens the answer": "nothing needs to be done",
                    "not": "copy that one's template",
                }
            ),
            severity="warning",
        )


def _without_images(case: Case) -> Effects:
    fields = case.blueprint.fields if case.has_model and case.blueprint.generates else {}
    if not any(fields.get(field) is not None for field in ("image_token_id", "image_token_index")):
        return
    # A processor takes the .jinja file or its own older one, and never the tokenizer's.
    older = case.side_files.json("chat_template.json") or {}
    text = older.get("chat_template") or chat_template(case.model.folder)
    if isinstance(text, str) and not _OF_IMAGES.search(text):
        yield INVALID.found(
            f"{case.blueprint.class_name} takes images, but the chat template is for text alone: "
            "it never writes an image's token. A chat with an image fails, or loses the image.",
            advice("copy the chat template of its base, if a trainer's export replaced that"),
            severity="warning",
        )


def _chats(case: Case) -> bool:
    return case.is_adapter or (case.has_model and case.blueprint.generates)


def _restored(case: Case, otherwise: Fix) -> tuple[Fix, Draft | None]:
    files = case.side_files
    own, theirs, model = files.tokenizer, files.model_tokenizer, case.reference
    if not (own and theirs and model and (wanted := theirs.templates.get("default"))):
        return otherwise, None
    text = chat_template(model.folder)
    tables, witness = tables_of(case), "the same end token"
    if own.roles.get("eos_token") != theirs.roles.get("eos_token"):
        ids = {theirs.added[token]: theirs.added[token] for token in wanted.tokens}
        unchanged = tables and kinship(case, tables, ids) == "equal"
        witness = "the template's tokens have the same rows" if unchanged else ""
    if wanted.refusal or not (witness and own.digest == theirs.digest and isinstance(text, str)):
        return otherwise, None
    if case.training.arguments.get("chat_template_path"):
        return advice(
            "copy the template that its training arguments name, chat_template_path"
        ), None
    differences = partial(_of_templates, chat_template(case.model.folder))
    if ran := from_its_run(case, "chat template", differences, _as_file):
        return ran
    fix = lossless(
        f"take the chat template of {model.name}",
        f"the two tokenizers have the same tokens, and {witness}",
        "if you trained with a template of your own, the model expects that one",
    )
    return fix, case.draft.with_files(_as_file(model.folder))


def _as_file(folder: Folder) -> Changes:
    return {CHAT_TEMPLATE: MemoryFile(CHAT_TEMPLATE, str(chat_template(folder)).encode())}
