"""Errors from opening a checkpoint's files. The wording gives the kind; verify gives the facts."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckptdiff.checks.files.format_metadata import METADATA
from ckptdiff.checks.settings.refused_settings import GENERATION
from ckptdiff.checks.training.optimizer_shapes import MISMATCH
from ckptdiff.checks.training.resume_files import UNFINISHED
from ckptdiff.core.findings import Finding
from ckptdiff.core.names import as_argument, shell_word
from ckptdiff.diagnosis import Rule, advice
from ckptdiff.diagnosis.damage import INVALID_JSON, LFS_POINTER, TRUNCATED, UNREADABLE
from ckptdiff.diagnosis.shared_rules import PARTIAL as WEIGHTS_ONLY
from ckptdiff.explainer.question import Question

REFUSED = Rule(
    "pickle-refused",
    "error",
    "torch.load refused a class or function that is not on its list (`weights_only`).",
    "That has been its default since torch 2.6. RNG files hold NumPy arrays, and hand-made "
    "checkpoints often hold arguments.",
    "`verify` reports calls that no checkpoint needs, without making them. repair "
    "extracts the weights into a file that needs no pickle.",
)

_CUT = "the save, the copy or the download was interrupted, or the disk filled up"
# The wording, the rule that verify would give, and the cause. The first that matches is taken.
_KINDS = (
    (
        r"invalid load key, .v.|Unsupported operand 118",
        LFS_POINTER,
        "The file is a Git LFS pointer, and not the weights",
    ),
    (
        r"invalid load key, .<.|Unsupported operand 60",
        UNREADABLE,
        "The file is a web page, most likely a download's error page",
    ),
    (
        r"HeaderTooLarge|header too large",
        UNREADABLE,
        "The file is not safetensors: a Git LFS pointer, a web page, or a torch file under that "
        "name",
    ),
    (
        r"MetadataIncompleteBuffer|incomplete metadata, file not fully covered",
        TRUNCATED,
        f"The file is shorter than its header says: {_CUT}. More rarely, it has bytes to spare",
    ),
    (
        r"HeaderTooSmall|header too small|InvalidHeaderLength|invalid header length",
        TRUNCATED,
        f"The file is empty or ends inside its header: {_CUT}",
    ),
    (
        r"InvalidHeader\w*|Error while deserializing header[\w :]{0,60}",
        UNREADABLE,
        "The file's header is damaged, or was written from an empty state dict",
    ),
    (
        r"failed finding central directory|failed reading zip archive|File is not a zip file",
        TRUNCATED,
        f"The zip archive lacks its directory, which is written last: {_CUT}",
    ),
    (
        r"PytorchStreamReader failed [\w /.:]{1,100}|Bad CRC-32|file in archive is not in a subdir",
        UNREADABLE,
        "An entry of the zip archive is damaged",
    ),
    (r"_open_zipfile_reader.{0,600}Errno 22", TRUNCATED, f"The zip archive is cut off: {_CUT}"),
    (
        r"in legacy \.tar format",
        UNREADABLE,
        "The file is most likely all zeros, which passes for an empty tar archive",
    ),
    (
        r"PytorchStreamWriter failed|unexpected pos \d+ vs \d+",
        TRUNCATED,
        "Saving failed part-way, most likely on a full disk, and left a file that is cut off",
    ),
    (
        r"in load .{0,600}EOFError|Ran out of input|pickle data was truncated"
        r"|unexpected EOF, expected \d+ more bytes",
        TRUNCATED,
        f"The file is empty or cut off: {_CUT}",
    ),
    (
        r"invalid load key|Unsupported operand \d+|Invalid magic number",
        UNREADABLE,
        "The file is not one that torch.save wrote; a safetensors file gives this too",
    ),
    (
        r"safetensors archive passed at.{1,400}?does not contain the valid metadata"
        r"|Incompatible safetensors file|metadata\.get\(.format.\).{0,200}?NoneType",
        METADATA,
        "The file lacks the format entry in its metadata, which older loaders ask for",
    ),
    (
        r"It looks like the config file at.{1,400}?is not a valid JSON",
        INVALID_JSON,
        "The config is not valid JSON, or was saved with a byte-order mark",
    ),
    (
        r"GenerationConfig is invalid|Fix these issues to save the configuration",
        GENERATION,
        "generation_config.json sets values that its other settings switch off, such as a "
        "temperature without do_sample. It loads so, and is refused when the model is saved",
    ),
    (
        r"(?:No such file|FileNotFoundError).{0,400}?trainer_state\.json",
        UNFINISHED,
        "The checkpoint has no trainer_state.json. If older ones have, it was never finished; "
        "if not, that trainer saves only weights",
    ),
    (
        r"Trying to restore (?:optimizer|training|learning rate scheduler) state but checkpoint",
        WEIGHTS_ONLY,
        "Lightning saved the weights alone (save_weights_only), so there is no state to resume "
        "from; load_from_checkpoint still loads them",
    ),
    (
        r"loaded state dict (?:contains a parameter group that"
        r"|has a different number of parameter groups)",
        MISMATCH,
        "The optimizer was saved for other parameters: the model, its frozen layers or its adapter "
        "have changed",
    ),
    (
        r"(?:exp_avg|optim.\w+\.py)(?:(?!File ).){0,600}?size of tensor a \(\d+\) must match",
        MISMATCH,
        "The optimizer's moments went to parameters of another size. They are matched by position: "
        "either the parameters are now listed in another order, as from a set, or were resized",
    ),
)
_GLOBAL = r"Unsupported (?:global: GLOBAL|class) ([\w.]{1,200})|Weights only load failed"
_PATH = r"""['"`]([^'"`\n]{1,400}\.(?:safetensors|bin|pt|pth|ckpt))['"`]"""
# An echoed line of source that joins or formats a path shows only a piece of it.
_BUILDS_PATH = re.compile(r"""join(?:path)?\(|Path\([^,)]{0,80},|[/+] ?['"]|\{|%[sd]""")


def _file_in(text: str) -> str | None:
    """Of several, any may be the faulty one."""
    lines = (line for line in text.splitlines() if not _BUILDS_PATH.search(line))
    paths = {path for line in lines for path in re.findall(_PATH, line)}
    return paths.pop() if len(paths) == 1 else None


def explain(question: Question) -> Iterator[Finding]:
    given = question.checkpoint
    path = (given.location if given else _file_in(question.text)) or "CKPT"
    where = shell_word(as_argument(path))
    for wording, rule, cause in _KINDS:
        if match := question.last(wording):
            question.observed.append(f'The error says: "{match[0][-120:]}".')
            question.without_files(
                "The cause was inferred from the error text; the file was not opened."
            )
            remedy = f"ckptdiff verify {where} confirms the cause, and says what can be saved"
            if rule is GENERATION:
                remedy = "set do_sample in that file, or remove the fields that the error names"
            elif rule is UNFINISHED:
                remedy = "ckptdiff timeline on the run's folder names the last good checkpoint"
            elif rule is MISMATCH:
                remedy = (
                    "build the model as it was when it was saved, with the same layers frozen, or "
                    "load the weights alone, with a new optimizer; "
                    f"ckptdiff verify {where} shows if the files disagree"
                )
            yield rule.found(
                f"{cause}.",
                advice(remedy),
                severity="error",
                from_wording=rule not in (WEIGHTS_ONLY, GENERATION),
            ).finding
            return
    if question.last(_GLOBAL):
        names = sorted(set(filter(None, re.findall(_GLOBAL, question.sentence))))
        held = ", ".join(names) or "an object that is not a tensor"
        question.observed.append(f"torch.load refused {held}.")
        if any(name.startswith("numpy") for name in names):
            question.inferred.append(
                "In a resume, NumPy arrays come from Lightning's hyper_parameters, or from the RNG "
                "file, which newer transformers allows."
            )
        yield REFUSED.found(
            f"The file pickles {held}, which torch.load does not allow under weights_only. That "
            "is no sign of damage.",
            advice(
                f"ckptdiff verify {where} reports any suspicious call in it, without running it; "
                f"if it holds weights, ckptdiff repair {where} -o weights.safetensors extracts them"
            ),
            refused=names,
        ).finding
