from __future__ import annotations

import re
import sys
from collections.abc import Iterable

from ckptdiff.containers import read_file
from ckptdiff.core.checkpoint import WeightFile, is_optimizer
from ckptdiff.core.findings import Severity
from ckptdiff.core.names import listing
from ckptdiff.diagnosis import Case, Effects, Rule, advice
from ckptdiff.loaders.single_file import WEIGHT_ENDINGS
from ckptdiff.loaders.training_arguments import ARGUMENTS
from ckptdiff.loaders.training_files import STATE_FILE, state_file
from ckptdiff.storage.memory import held_if_small

CALL = Rule(
    "pickled-call",
    "error",
    "A pickle calls a function that no checkpoint needs.",
    "torch.load without `weights_only` would run it; ckptdiff never does. Anything from Python's "
    "own library that is not a plain data type is an error, and a call of another package's "
    "function is a warning. Classes of other packages are not reported, so silence is no proof "
    "that a file is safe to unpickle.",
    "Do not unpickle the file. repair with an output that ends in .safetensors takes only the "
    "weights.",
)

_STANDARD = {*sys.stdlib_module_names, "__builtin__", "copy_reg", "commands"}
_DATA_TYPES = re.compile(
    r"(builtins|__builtin__)\.(set|frozenset|list|dict|tuple|bytes|bytearray|str|unicode|int|long"
    r"|float|complex|bool|slice|x?range|object|getattr|Ellipsis|NotImplemented"
    r"|type|NoneType|min|max|sum|abs|len|round|pow|any|all)"
    r"|(collections|datetime|decimal|fractions|enum|math|array|zoneinfo)\.\w+"
    r"|typing\.[A-Z]\w*(?<!ForwardRef)|pathlib(\._local)?\.\w*Path|argparse\.Namespace|uuid\.(UUID|SafeUUID)"
    r"|types\.SimpleNamespace|copy_?reg\.(_reconstructor|__newobj__)|_codecs\.encode"
    r"|functools\.partial|re\._compile|random\.Random|logging\.getLogger|time\.struct_time"
    r"|_?operator\.(getitem|itemgetter|add|sub|mul|truediv|neg|or_|eq|ne|[lg][te])"
)
_WAY_OUT = re.compile(
    r"\.(os|sys|subprocess|builtins|__(?!main__)\w+__|eval|exec|system|runstring)(\.|$)"
)
_REBUILDS = re.compile(
    r"(torch|numpy|kernels|pandas|sklearn|scipy|omegaconf)\.([\w.]*\.)?"
    r"(_?(rebuild|reconstruct|unpickle|new|_pyx_unpickle)\w*|\w+_ctor|scalar|dtype|device|_get_layout|_frombuffer)"
)


def check(case: Case) -> Effects:
    checkpoint = case.checkpoint
    own = checkpoint.format.partitioned
    parts = [
        checkpoint.part(n)
        for n in checkpoint.parts
        if own or not is_optimizer(n) or n == case.part_name
    ]
    files = [file for part in parts for file in part.files]
    if checkpoint.owns_folder:
        known = {file.source.name for file in files}
        for name in checkpoint.folder.files.keys() - known:
            beside = name.endswith(WEIGHT_ENDINGS) and not name.endswith(".safetensors")
            # On the hub, only what is small: each further file takes several requests.
            wanted = (
                name == ARGUMENTS
                if checkpoint.folder.published
                else beside or STATE_FILE.fullmatch(name)
            )
            if wanted and (file := state_file(checkpoint, name)):
                files.append(file)
    unique = {file.source: file for file in files if file.embedded is None}
    yield from _reports(sorted(unique.values(), key=lambda file: file.source.name))


def _reports(files: Iterable[WeightFile]) -> Effects:
    for file in files:
        found = {
            n: level for n, called in file.globals.items() if (level := _severity_of(n, called))
        }
        if found:
            yield CALL.found(
                f"{file.source.name} asks for {listing(sorted(found))}, which unpickling would "
                "run. ckptdiff did not.",
                advice(
                    "never load it with weights_only=False; repair -o weights.safetensors takes "
                    "only the weights"
                ),
                severity="error" if "error" in found.values() else "warning",
                about_files=[file.source.name],
                names=sorted(found),
            )


def _severity_of(name: str, called: bool) -> Severity | None:
    if _DATA_TYPES.fullmatch(name):
        return None
    if name.partition(".")[0] in _STANDARD or _WAY_OUT.search(name):
        return "error"
    is_class = name.rpartition(".")[2].lstrip("_")[:1].isupper()
    return "warning" if called and not is_class and not _REBUILDS.fullmatch(name) else None


def check_embedded(case: Case) -> Effects:
    """A .distcp file is many small torch files, too many to open when only headers are wanted."""
    checkpoint = case.checkpoint
    parts = map(checkpoint.part, checkpoint.parts if checkpoint.format.in_pieces else ())
    files = {
        file.source: file for part in parts for file in part.files if file.embedded is not None
    }
    for file in files.values():
        for entry in file.embedded or ():
            file.note_globals(read_file(held_if_small(entry)))
    yield from _reports(files.values())
