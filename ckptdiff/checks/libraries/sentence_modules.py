from __future__ import annotations

from ckptdiff.comparison.settings import between
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.files import Folder
from ckptdiff.core.findings import Fix
from ckptdiff.core.names import listing
from ckptdiff.core.releases import release_of
from ckptdiff.diagnosis import (
    Case,
    Diagnosis,
    Draft,
    Effects,
    Rule,
    Skipped,
    advice,
    lossless,
    undecided,
)
from ckptdiff.diagnosis.config_fix import as_facts, shown
from ckptdiff.diagnosis.damage import FILE_MISSING, INVALID_JSON, report
from ckptdiff.diagnosis.needs import OWN_FOLDER, needs
from ckptdiff.diagnosis.positions import position_tables
from ckptdiff.diagnosis.rule import unless_trained_so
from ckptdiff.diagnosis.shared_rules import PARTS_MISMATCH
from ckptdiff.loaders.members import (
    MODULES,
    SENTENCE_FILES,
    SENTENCE_SETTINGS,
    TRANSFORMER_SETTINGS,
    Module,
    is_sentence_model,
    members_of,
    module_folders,
    modules,
)
from ckptdiff.loaders.sentence_settings import pooling_modes, pooling_width, sentence_settings
from ckptdiff.loaders.side_files import CONFIG, json_object, read_json, with_changes

LOST = Rule(
    "modules-missing",
    "warning",
    "A sentence-transformers model has lost modules.json.",
    "SentenceTransformer then takes the mean of the token vectors, and leaves out the model's own "
    "pooling, dense layers, normalisation and prompts. Nothing fails; the embeddings change.",
    "repair takes MODEL's list if the folder has just the same modules.",
)
DIFFER = Rule(
    "modules-differ",
    "warning",
    "A sentence-transformers model pools, normalises or prompts differently than MODEL.",
    "The same text then gives another vector. Added dense layers and prompts, and another length, "
    "are what fine-tuning brings, and are not reported.",
    "None, as it may have been trained so. Otherwise copy MODEL's files.",
    may_be_trained_so=True,
)

_LENGTH = "max_seq_length"
_OF_THE_VECTOR = ("pooling_mode", "include_prompt", "similarity_fn_name")
_RESERVED_ROWS = 2  # RoBERTa's positions start after the pad id
_TOKENS, _VECTOR = "token_embeddings", "sentence_embedding"  # features that modules pass on
_SAVES_NORMALIZE = (6, 3)  # the first release that is known to write a file for it
_CARD_BYTES = 1 << 20
_NEED_NO_FILES = ("Normalize", "Dropout")


@needs(OWN_FOLDER)
def check(case: Case) -> Effects:
    # A merge gets its modules as it is written, and is checked then.
    if case.checkpoint.format.in_memory or _is_a_module(case.checkpoint.folder):
        return
    others = (each.folder for each in (case.reference, case.options.source) if each)
    own, model = case.checkpoint.folder, next(filter(modules, others), None)
    # A cross-encoder is a classifier, and needs no modules.
    if case.has_model and "Classification" in case.blueprint.class_name:
        model = None
        if MODULES not in own.files:
            return
    embeds = case.has_model and case.blueprint.class_name.endswith("Model")
    if MODULES not in own.files and (is_sentence_model(own) or (model and embeds)):
        yield _lost(case, own, model)
    elif MODULES in own.files and modules(own) is None:
        fix, fixed = _list_of_model(case, own, model)
        message = f"{MODULES} is not the list that sentence-transformers writes, so loading raises."
        yield INVALID_JSON.found(message, fix, fixed=fixed, about_files=[MODULES])
    if listed := modules(case.model.folder):
        yield from _files(case, listed)
        yield from _widths(case, listed)
        yield from _settings(case, model)
        yield from _length(case)


def _is_a_module(folder: Folder) -> bool:
    """Whether it is a transformer within a model, whose modules.json lies further up."""
    for above in (folder.parent, folder.parent.parent if folder.parent else None):
        if above and MODULES not in folder.files and MODULES in above.files:
            return any(each.name == folder.name for each in members_of(above).values())
    return False


def _length(case: Case) -> Effects:
    if not case.has_transformers_model:
        return
    limit = sentence_settings(case.model.folder).get(_LENGTH)
    rows = case.blueprint.fields.get("max_position_embeddings")
    if type(limit) is not int or type(rows) is not int or limit <= rows - _RESERVED_ROWS:
        return
    for table in position_tables(case.view.model):
        if table.kind == "learned" and table.longest < min(limit, rows):
            yield PARTS_MISMATCH.found(
                f"Texts are cut at {min(limit, rows):,} tokens, but {table} takes only "
                f"{table.longest:,}. encode() raises on a long text.",
                advice(f"set the model's {_LENGTH} to {table.longest}, and save it again"),
                severity="warning",
            )


def _lost(case: Case, own: Folder, model: Folder | None) -> Diagnosis:
    left_out = [name.partition("_")[2] for name in module_folders(own)]
    left_out = left_out or [module.kind for module in (model and modules(model)) or ()][1:]
    fix, fixed = _list_of_model(case, own, model)
    return LOST.found(
        f"There is no {MODULES}. SentenceTransformer loads the folder without a warning, takes the "
        f"mean of the token vectors in place of {listing(left_out) or 'its own modules'}, and "
        "drops any prompts: the embeddings change.",
        fix,
        fixed=fixed,
    )


def _list_of_model(case: Case, own: Folder, model: Folder | None) -> tuple[Fix, Draft | None]:
    otherwise = advice(f"copy {SENTENCE_FILES} from where the model was saved")
    if not (model and (listed := modules(model))):
        return otherwise, None
    # A module that is not there may never have been, so the folders must be just MODEL's.
    if set(module_folders(own)) != {module.path for module in listed if module.path}:
        return otherwise, None
    witness = "the folder has just the modules that it lists"
    if listed[-1].kind != "Normalize" and _may_have_lost_empty_folders(own):
        possibilities = {
            "training added no module": f"copy {model.path_of(MODULES)} into it",
            "it added a Normalize module": f"copy {MODULES} from where the model was saved",
        }
        return undecided(possibilities), None
    fix = lossless(f"take {MODULES} from {model.path}", witness)
    return fix, case.draft.with_files({MODULES: model.files[MODULES]})


def _may_have_lost_empty_folders(own: Folder) -> bool:
    """Older releases save Normalize as an empty folder, which git and object stores leave out."""
    versions = json_object(own.files.get(SENTENCE_SETTINGS)).get("__version__")
    stated = versions.get("sentence_transformers") if isinstance(versions, dict) else None
    if release_of(stated) >= _SAVES_NORMALIZE:
        return False
    card = own.files["README.md"].read(0, _CARD_BYTES) if "README.md" in own.files else b""
    return b"): Pooling(" not in card or b"): Normalize(" in card  # it lists the modules


def _config_of(case: Case, module: Module) -> Config:
    return json_object(case.checkpoint.folder.find(f"{module.path}/{CONFIG}"))


def _files(case: Case, listed: list[Module]) -> Effects:
    folder = case.checkpoint.folder
    for module in listed:
        path = f"{module.path}/{CONFIG}"
        if not module.built_in:
            yield Skipped(f"the module {module.kind}", "it is code of the model's own")
        if not (module.path and module.built_in) or _config_of(case, module):
            continue
        damage = read_json(folder.find(path))[1]
        if damage and module.path not in case.checkpoint.members:
            yield report([damage], f" It is that of {module.path}.", part=module.path)
            continue
        if module.kind in _NEED_NO_FILES or (
            folder.find(path) and module.path in case.checkpoint.members
        ):
            continue
        if module.path in folder.folders and module.kind not in ("Pooling", "Dense", "Transformer"):
            continue  # others have names of their own for their files
        yield FILE_MISSING.found(
            f"{MODULES} lists {module.kind} in {module.path}, but {path} is missing. "
            "SentenceTransformer raises.",
            advice(
                "copy that folder from where the model was saved; nothing else records its settings"
            ),
            part=module.path,
        )


def _widths(case: Case, listed: list[Module]) -> Effects:
    """Each module must take what the one before it gives."""
    widths: dict[str, tuple[int, str]] = {}  # of each named feature, with the module that wrote it
    for module in listed:
        config = _config_of(case, module) if module.path else case.draft.config or {}
        read = str(config.get("module_input_name") or _VECTOR)
        written = str(config.get("module_output_name") or read)
        made = None
        if module.built_in and module.kind in _NEED_NO_FILES and written == read:
            continue
        if not module.built_in or module.kind not in ("Transformer", "Pooling", "Dense"):
            widths = {}  # it may write any feature
        elif module.kind == "Transformer":
            known = case.blueprint.fields if not module.path and case.has_model else config
            made = next((known[f] for f in ("hidden_size", "d_model", "dim") if f in known), None)
            widths, written = {}, _TOKENS
            made = made if _gives_hidden_states(case, module) else None
        elif module.kind == "Pooling" and config and _TOKENS in widths:
            (width, giver), stated = widths[_TOKENS], pooling_width(config)
            if stated != width:
                yield _misfit(module, f"states a width of {stated}", giver, width, raises=False)
            made = width * len(pooling_modes(config))
        elif module.kind == "Dense" and module.path not in case.known.faulty_files:
            stated, stored = config.get("in_features"), _stored_width(case, module)
            if read in widths and stored[1:] == [stated] and stated != widths[read][0]:
                width, giver = widths[read]
                yield _misfit(module, f"takes vectors of {stated}", giver, width, raises=True)
            made = stored[0] if stored else None
        widths.pop(written, None)
        if type(made) is int:
            widths[written] = made, module.path or "the transformer"


def _gives_hidden_states(case: Case, module: Module) -> bool:
    """It can be set to give logits, or a pooled vector, instead."""
    path = f"{module.path or '.'}/{TRANSFORMER_SETTINGS}"
    settings = json_object(case.checkpoint.folder.find(path))
    return bool(
        settings.get("transformer_task", "feature-extraction") == "feature-extraction"
        and settings.get("module_output_name", _TOKENS) == _TOKENS
    )


def _stored_width(case: Case, module: Module) -> list[int]:
    """By the weights, as a config that contradicts them has its own finding."""
    member = case.checkpoint.members.get(module.path)
    weight = member and member().part().tensors.get("linear.weight")
    return list(weight.shape) if weight else []


def _misfit(module: Module, says: str, giver: str, width: int, raises: bool) -> Diagnosis:
    effect = "encode() raises." if raises else "The model then misreports its dimension."
    return PARTS_MISMATCH.found(
        f"{module.path} {says}, and {giver} gives {width}. {effect}",
        advice("one of them is another model's; copy it again from where it was saved"),
        severity="error" if raises else "warning",
        part=module.path,
    )


def _settings(case: Case, model: Folder | None) -> Effects:
    own = sentence_settings(with_changes(case.checkpoint.folder, case.draft.side_files))
    prompts = (case.side_files.json(SENTENCE_SETTINGS) or {}).get("prompts") or {}
    default = own["default_prompt_name"]
    if default is not None and default not in (*prompts, "query", "document"):
        yield PARTS_MISMATCH.found(
            f"{SENTENCE_SETTINGS} has the default prompt {shown(default)}, and no such prompt. "
            "SentenceTransformer raises.",
            advice("add the prompt that it was trained with, or remove default_prompt_name"),
        )
    if not (model and case.reference and model is case.reference.folder):
        return
    theirs = sentence_settings(model)
    stated = [f for f in _OF_THE_VECTOR if f in own and f in theirs]
    facts = as_facts(each for each in between(MODULES, own, theirs) if each.field in stated)
    facts += [f"it has no {kind}" for kind in theirs["modules"] if kind not in own["modules"]]
    files = case.checkpoint.folder.files
    if (
        TRANSFORMER_SETTINGS in model.files.keys() - files.keys()
        and own[_LENGTH] != theirs[_LENGTH]
    ):
        facts.append(
            f"it has no {TRANSFORMER_SETTINGS}, and truncates texts at {own[_LENGTH]} tokens"
        )
    if lost := [name for name in theirs["prompts"] if name not in own["prompts"]]:
        facts.append(f"it has no prompt for {listing(lost)}")
    if facts:
        yield DIFFER.found(
            f"Unlike in {case.reference.name}, {listing(facts, 5)}. The same text gives another "
            "vector, or another score.",
            unless_trained_so("copy that model's files"),
        )
