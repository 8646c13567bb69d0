"""Whether a diffusers pipeline has all its components, and they fit each other."""

from __future__ import annotations

import re

from ckptdiff.comparison import settings as differences
from ckptdiff.comparison.settings import differences_in, skipped_in
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.files import Folder
from ckptdiff.core.names import listing
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Skipped, advice, lossless, undecided
from ckptdiff.diagnosis.config_fix import as_facts
from ckptdiff.diagnosis.damage import FILE_MISSING, report
from ckptdiff.diagnosis.rule import unless_trained_so
from ckptdiff.diagnosis.shared_rules import CONFIG_DIFFERS, PARTS_MISMATCH
from ckptdiff.loaders.harmless import has_tokenizer
from ckptdiff.loaders.members import PIPELINE_INDEX, components, members_of
from ckptdiff.loaders.side_files import CONFIG, json_object, read_json
from ckptdiff.loaders.weight_sets import VARIANT, weight_sets
from ckptdiff.model import Model
from ckptdiff.stats import equal_values

_MODULAR_INDEX = "modular_model_index.json"
# These feed their text encoders' joined output to the UNet, and decode its latents with the VAE.
_KNOWN_PIPELINE = re.compile(
    r"(StableDiffusion(XL)?(ControlNet)?|LatentConsistencyModel)(Img2Img|Inpaint|InstructPix2Pix)?"
    r"Pipeline"
)
_ENCODERS = ("text_encoder", "text_encoder_2")
_OF_ITS_ROLE = ("_class_name", "architectures", "in_channels", "out_channels")
_DENOISER = re.compile("unet|transformer|prior$|decoder$")
_SCHEDULER = "scheduler/scheduler_config.json"
# Samplers are swapped freely; these say what the model was trained to predict.
_OF_TRAINING = ("prediction_type", "beta_start", "beta_end", "beta_schedule", "num_train_timesteps")


def check(case: Case) -> Effects:
    checkpoint = case.checkpoint
    folder, model = checkpoint.folder, case.reference.folder if case.reference else None
    if not checkpoint.only_members:
        return
    if PIPELINE_INDEX not in folder.files:
        if _MODULAR_INDEX in folder.files:
            yield Skipped(
                "whether the components are complete and fit each other",
                "ckptdiff does not know modular pipelines",
            )
            if damage := read_json(folder.files[_MODULAR_INDEX])[1]:
                yield report([damage])
        elif "scheduler" in folder.folders:
            yield _no_index(case, model)
        return
    if damage := read_json(folder.files[PIPELINE_INDEX])[1]:
        yield report([damage])
    for name, kind in components(folder).items():
        if name in checkpoint.members:
            if CONFIG not in folder.folders[name].files:
                message = f"{name} has no {CONFIG}, so from_pretrained raises."
                yield FILE_MISSING.found(
                    message, advice("copy it from where it was saved"), part=name
                )
            continue
        files = folder.folders[name].files if name in folder.folders else {}
        lacks = {
            "Scheduler": "scheduler_config.json" not in files,
            # One of bytes needs no vocabulary.
            "Tokenizer": bool(files)
            and not has_tokenizer(folder.folders[name])
            and "ByT5" not in kind,
        }
        if not files or any(word in kind and lost for word, lost in lacks.items()):
            yield _absent(case, name, kind, model)
        for source in files.values():
            if source.name.endswith(".json") and (damage := read_json(source)[1]):
                yield report([damage], f" It is that of {name}.", part=name)
    yield from _variants(folder)
    yield from _fit(case)
    if model and case.reference and folder.find(_SCHEDULER) and model.find(_SCHEDULER):
        yield from _scheduler(case, case.reference.name, model)


def _variants(folder: Folder) -> Effects:
    sets = {name: weight_sets(each, None) for name, each in members_of(folder).items()}
    only = [name for name, found in sets.items() if found and VARIANT.fullmatch(found[0])]
    if only and len(only) < len(sets):
        yield FILE_MISSING.found(
            f"{listing(only)} has its weights only as a variant ({sets[only[0]][0]}), unlike the "
            "other components. from_pretrained raises unless it is given that variant.",
            advice("fetch its main weights, or load the pipeline with variant=..."),
            severity="warning",
            part=only[0],
        )


def _no_index(case: Case, model: Folder | None) -> Diagnosis:
    fix, fixed = advice("copy it from where the pipeline was saved"), None
    if case.reference and model and (index := _index_like(case, model)):
        options = [k for k, v in index.items() if k[0] != "_" and not isinstance(v, list)]
        options = [name for name in options if name != "requires_safety_checker"]
        fix = lossless(
            f"write {PIPELINE_INDEX} like that of {case.reference.name}, with the class that the "
            "folder's own scheduler states",
            "the folder has just those components, and they take the same inputs",
            f"nothing but the index recorded {listing(options)}" if options else None,
        )
        fixed = case.draft.with_files({PIPELINE_INDEX: index})
    message = f"The folder has no {PIPELINE_INDEX}, so DiffusionPipeline.from_pretrained raises."
    return FILE_MISSING.found(message, fix, fixed=fixed)


def _index_like(case: Case, model: Folder) -> Config | None:
    """MODEL's index, in which the schedulers are those that the checkpoint's own files state."""
    folder, listed = case.checkpoint.folder, components(model)
    if listed.keys() != {name for name in folder.folders if not name.startswith(".")}:
        return None
    index = dict(json_object(model.files[PIPELINE_INDEX]))
    for name, kind in listed.items():
        if "Scheduler" in kind:
            stated = json_object(folder.find(f"{name}/scheduler_config.json")).get("_class_name")
            if not isinstance(stated, str):
                return None
            index[name] = [index[name][0], stated]
        own, theirs = (json_object(each.find(f"{name}/{CONFIG}")) for each in (folder, model))
        # A UNet that was given more inputs, as for editing images, needs another pipeline.
        if any(own.get(field) != theirs.get(field) for field in _OF_ITS_ROLE):
            return None
    return index


def _absent(case: Case, name: str, kind: str, model: Folder | None) -> Diagnosis:
    fix, fixed = advice("copy that folder from where the pipeline was saved"), None
    # A component with weights may have been trained.
    weightless = model and name in model.folders and name not in members_of(model)
    if case.reference and model and weightless and components(model).get(name) == kind:
        base, own = case.reference.name, case.checkpoint.folder
        if witness := _still_fits(case, name, kind, model):
            caveat = f"if training changed the {name}, that is lost"
            fix = lossless(f"take the missing files of {name} from {base}", witness, caveat)
            files = {f"{name}/{n}": source for n, source in model.folders[name].files.items()}
            fixed = case.draft.with_files({n: s for n, s in files.items() if not own.find(n)})
        else:
            fix = undecided(
                {
                    f"training kept the {name} of {base}": f"copy {model.path_of(name)} into it",
                    "training changed it": "copy it from where the pipeline was saved",
                }
            )
    return FILE_MISSING.found(
        f"{PIPELINE_INDEX} lists {name} ({kind}), and files of it are missing. from_pretrained "
        "fails, or builds an empty one.",
        fix,
        severity="warning" if name == "safety_checker" else "error",
        fixed=fixed,
        part=name,
    )


def _still_fits(case: Case, name: str, kind: str, model: Folder) -> str | None:
    """What shows that MODEL's component is the one that the weights were trained with."""
    if "Scheduler" not in kind and "Tokenizer" not in kind:
        return "it has no weights, and is of the same class there"
    by_values = "Scheduler" in kind  # nothing in the shapes tells noise from velocity
    encoder = name.replace("tokenizer", "text_encoder")
    users = [
        n for n in case.checkpoint.members if (_DENOISER.match(n) if by_values else n == encoder)
    ]
    if not users or (by_values and case.options.shapes_only):
        return None
    for user in users:
        own = case.checkpoint.members[user]().part()
        member = Model("", case.options.environment, folder=model).members.get(user)
        theirs = member and member.weights(values=by_values)
        if theirs is None or own.damage:
            return None
        if by_values:
            fits = own.tensors.keys() == theirs.tensors.keys() and all(
                equal_values(t, theirs.tensors[n], rounded=True) for n, t in own.tensors.items()
            )
        else:
            sizes = (
                {t.shape for t in part.tensors.values() if t.shape[1:]} for part in (own, theirs)
            )
            fits = next(sizes) <= next(sizes)
        if not fits:
            return None
    if by_values:
        return f"{listing(users)} has the same weights there, so it was not trained any further"
    return f"{encoder} has no rows for added tokens"


def _fit(case: Case) -> Effects:
    """By the weights, as a config that contradicts them has its own finding."""
    members = case.checkpoint.members
    kind = json_object(case.checkpoint.folder.files[PIPELINE_INDEX]).get("_class_name")
    if not _KNOWN_PIPELINE.fullmatch(str(kind)):
        reason = f"ckptdiff does not know how {kind} connects them"
        yield Skipped("whether the components fit each other", reason)
        return

    def size(part: str, ending: str, axis: int) -> int | None:
        tensors = members[part]().part().tensors if part in members else {}
        shapes = (t.shape for name, t in tensors.items() if name.endswith(ending) and t.shape[1:])
        return next((shape[axis] for shape in shapes), None)

    config: Config = (members["unet"]().config or {}) if "unet" in members else {}
    widths = [size(name, "token_embedding.weight", 1) for name in members if name in _ENCODERS]
    taken = size("unet", "attn2.to_k.weight", 1)
    plain = type(config.get("cross_attention_dim")) is int and not config.get("encoder_hid_dim")
    if plain and taken and widths and all(widths) and taken != sum(filter(None, widths)):
        said = f"unet attends to vectors of {taken}, and the text encoders give {widths}"
        yield _misfit(said, "unet")
    made, wanted = size("unet", "conv_out.weight", 0), size("vae", "decoder.conv_in.weight", 1)
    if made and wanted and made not in (wanted, 2 * wanted):  # some predict a variance too
        yield _misfit(f"unet makes latents of {made} channels, and vae takes {wanted}", "vae")


def _misfit(said: str, part: str) -> Diagnosis:
    return PARTS_MISMATCH.found(
        f"{said}. The pipeline loads, and raises when it is called.",
        advice("one of them is another pipeline's; take both from the same one"),
        part=part,
    )


def _scheduler(case: Case, name: str, model: Folder) -> Effects:
    own, theirs = (
        Model(each.path, case.options.environment, read_json(each.find(_SCHEDULER))[0] or {}, each)
        for each in (case.checkpoint.folder, model)
    )
    if not (own.config and theirs.config):
        return
    found = list(differences.of_configs(own, theirs, any_kind=True))
    yield from skipped_in(found)
    facts = as_facts(
        each
        for each in differences_in(found)
        if each.field in _OF_TRAINING and None not in (each.a, each.b)
    )
    if facts:
        yield CONFIG_DIFFERS.found(
            f"Unlike in the scheduler of {name}, {listing(facts, 5)}. Unless the model was trained "
            "so, its images are noise or washed out.",
            unless_trained_so(f"copy that one's {_SCHEDULER}"),
            part="scheduler",
        )
