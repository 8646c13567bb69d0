"""The differences of meaning between two models' small files. Equal files ask no library."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator

from ckptdiff.backends import Unavailable
from ckptdiff.backends.readings import Refused
from ckptdiff.comparison.tokenizers import tokenizer_differences, written_differences
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import flat_fields, leaf
from ckptdiff.core.findings import Skipped
from ckptdiff.core.libraries import TRANSFORMERS, kind_of, library_of
from ckptdiff.core.results import SettingDiff
from ckptdiff.core.settings import is_for_beams, is_for_sampling, is_harmless
from ckptdiff.loaders.members import MODULES, is_sentence_model
from ckptdiff.loaders.sentence_settings import score_activation, sentence_settings
from ckptdiff.loaders.side_files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    MODEL_FILE,
    PROCESSOR_FILES,
    TOKENIZER,
    read_json,
)
from ckptdiff.model import Model
from ckptdiff.model.trials import with_tokenizer_as_saved

Found = Iterator[SettingDiff | Skipped]

# The first wording that a field's name has says what it does.
_EFFECTS = {
    CONFIG: (
        ("id2label", "predictions get the wrong label"),
        ("problem_type", "a pipeline turns the logits into scores differently"),
        ("model_type", "another architecture is built"),
        ("rope|rotary", "positions are encoded differently, which matters most on long inputs"),
        ("position_embeddings$|positions$|n_ctx", "the context has another length"),
        ("_act$|activation|act_fn", "another activation function is applied"),
        ("eps(ilon)?$", "the norms' outputs shift, most where activations are small"),
        ("window|layer_types", "the attention window has a different size"),
        ("tie_word", "one ties its head to the embedding, which in a few models scales the output"),
        ("token_(id|index)$", "the model uses a different token in this role"),
        (r"^tokenizer\.", "the two tokenize text differently"),
        ("", "the model computes something else"),
    ),
    GENERATION_CONFIG: (
        ("^eos_token_id", "generation stops on other tokens"),
        ("start_token|bos_token|forced", "generation starts or ends with other tokens"),
        ("length$|new_tokens", "answers are cut off at a different length"),
        ("", "generate() chooses other tokens"),
    ),
    ADAPTER_CONFIG: (
        ("alpha|rslora", "equal weights act with different strengths"),
        ("", "the adapter is applied differently"),
    ),
    MODULES: (
        ("similarity", "the same vectors get other scores"),
        ("lower_case", "one side no longer lower-cases its texts"),
        ("activation", "CrossEncoder turns the same logits into other scores"),
        ("max_seq_length", "long texts are truncated at a different length"),
        ("", "the same text gives another vector"),
    ),
    PROCESSOR_FILES[0]: (("", "the same image or sound is preprocessed differently"),),
}
_CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq")  # as the adapter loads


def settings_between(a: Model, b: Model) -> Found:
    """All that two models in standard form differ in, apart from their weights."""
    if damage := [*damage_to(a), *damage_to(b)]:
        yield from damage
        return
    # Only from a model on disk can a file be lost. Others never had one, or use their base's.
    on_disk = a.has_files and b.has_files
    yield from _of_the_models(a, b)
    if on_disk:
        yield from of_sentence_models(a, b)
    if a.conversion.vocabulary or b.conversion.vocabulary:
        yield from written_differences(a, b)
    elif on_disk or (a.has_tokenizer and b.has_tokenizer):
        # sentence-transformers has kept its length in either of two files.
        said = "model_max_length" if all(MODULES in m.folder.files for m in (a, b)) else None
        yield from (e for e in of_tokenizers(a, b) if isinstance(e, Skipped) or e.field != said)
    elif a.has_tokenizer != b.has_tokenizer and not (lacking := b if a.has_tokenizer else a).live:
        yield Skipped("the tokenizer", f"{lacking.name} has none")
    if on_disk or (a.has_processor and b.has_processor):
        yield from of_processors(a, b)


def differences_in(found: Iterable[SettingDiff | Skipped]) -> list[SettingDiff]:
    return [each for each in found if isinstance(each, SettingDiff)]


def skipped_in(found: Iterable[SettingDiff | Skipped]) -> list[Skipped]:
    return [each for each in found if isinstance(each, Skipped)]


def _of_the_models(a: Model, b: Model) -> Found:
    of_a, of_b = a.conversion.settings, b.conversion.settings
    if of_a is not None and of_b is not None:
        yield from between(CONFIG, of_a, of_b)
    elif (converted := of_b if of_a is None else of_a) is not None:
        other = a if of_a is None else b
        stated = flat_fields(other.config)
        theirs = {field: stated.get(field) for field in converted}
        yield from between(CONFIG, *((theirs, converted) if other is a else (converted, theirs)))
        if is_sentence_model(other.folder):
            yield Skipped("pooling, normalisation and prompts", "only one side has files for them")
    elif a.adapter_settings is not None and b.adapter_settings is not None:
        yield from _of_adapters(a, [a.adapter_settings, b.adapter_settings])
    elif a.config and b.config:
        yield from of_configs(a, b)
        if all(CONFIG in each.folder.files for each in (a, b)):
            yield from of_generation(a, b)
    elif a.config or b.config:
        bare, lacking = ("B", b) if a.config else ("A", a)
        if a.is_model_folder and b.is_model_folder:
            x, y = ("present" if each.config else None for each in (a, b))
            yield SettingDiff(CONFIG, "config", x, y, f"{bare} has no config to load")
        else:
            yield Skipped("the settings", f"{lacking.name} has no config")


def of_configs(a: Model, b: Model, any_kind: bool = False) -> Found:
    """With `any_kind`, fields are compared even if the configs are for two classes."""
    stated = [_stated(each.config) for each in (a, b)]

    def asked() -> list[Config]:
        x, y = (each.for_this_release.fields for each in (a, b))
        if a.config.get("architectures") == b.config.get("architectures"):
            return [x, y]
        # A class that generates takes these ids from its generation config instead.
        unread = {field for field in x.keys() ^ y.keys() if field.endswith("_token_id")}
        return [{f: value for f, value in each.items() if f not in unread} for each in (x, y)]

    if stated[0] != stated[1]:
        yield from _of_fields(CONFIG, stated, asked, any_kind)


def of_generation(a: Model, b: Model) -> Found:
    if any(library_of(each.config) is not TRANSFORMERS for each in (a, b)):
        return
    stated = [_stated(each.json(GENERATION_CONFIG) or each.config) for each in (a, b)]
    if stated[0] != stated[1]:
        files = [_stated(each.json(GENERATION_CONFIG) or {}) for each in (a, b)]
        yield from _of_fields(GENERATION_CONFIG, files, lambda: [a.generation, b.generation])


def _of_adapters(a: Model, settings: list[Config]) -> Found:
    def read(each: Config) -> Config:
        fields = {f: v or None for f, v in each.items() if not is_harmless(f, "adapter")}
        start = str(each.get("init_lora_weights"))
        return fields | ({"init_lora_weights": start} if _CHANGES_THE_BASE.match(start) else {})

    def asked() -> list[Config]:
        defaults = map(a.environment.adapter_fields, settings)
        return [
            read(usual | {"init_lora_weights": each.get("init_lora_weights")})
            for usual, each in zip(defaults, settings, strict=True)
        ]

    if (stated := list(map(read, settings)))[0] != stated[1]:
        yield from _of_fields(ADAPTER_CONFIG, stated, asked)


def of_tokenizers(a: Model, b: Model) -> Found:
    if a.has_tokenizer != b.has_tokenizer:
        yield _one_sided(TOKENIZER, "tokenizer", a.has_tokenizer)
    elif a.has_tokenizer and a.tokenizer_copies != b.tokenizer_copies:
        sides = [each.for_this_release for each in (a, b)]
        if a.environment.has_transformers_4:
            sides = [with_tokenizer_as_saved(each) or each for each in sides]
        yield from _of_loaded(TOKENIZER, "tokenizer", sides[0], sides[1], tokenizer_differences)


def of_processors(a: Model, b: Model) -> Found:
    def differences(a: Model, b: Model) -> Iterator[SettingDiff]:
        # What ties a tokenizer to an image processor, such as the tokens that an image takes.
        files = [each.json(PROCESSOR_FILES[1]) or {} for each in (a, b)]
        named = files[0].get("processor_class") or files[1].get("processor_class")
        usual = a.environment.processor_defaults(named) if isinstance(named, str) else {}
        x, y = (_stated(usual | each) for each in files)
        shared = [f for f in x if f in y and "." not in f and f != "processor_class"]
        ours, theirs = ({f: own[f] for f in shared} | e.processor for e, own in ((a, x), (b, y)))
        return between(PROCESSOR_FILES[0], ours, theirs)

    if a.has_processor != b.has_processor:
        yield _one_sided(PROCESSOR_FILES[0], "processor", a.has_processor)
    elif a.processor_copies != b.processor_copies:
        yield from _of_loaded(PROCESSOR_FILES[0], "processor", a, b, differences)


def of_sentence_models(a: Model, b: Model) -> Found:
    ours, theirs = sentence_settings(a.folder), sentence_settings(b.folder)
    if any(score_activation(each.folder) for each in (a, b)):
        x, y = ({"activation_fn": _activation_of(each)} for each in (a, b))
        yield from between(MODULES, x, y)
    if bool(ours) != bool(theirs) and (ours or theirs)["modules"] == ["Transformer"]:
        return  # a cross-encoder, which older releases saved without a list
    if bool(ours) != bool(theirs) and not is_sentence_model((plain := b if ours else a).folder):
        why = f"{plain.name} is a plain transformers model; SentenceTransformer would mean-pool it"
        yield Skipped("pooling, normalisation and prompts", why)
        return
    if bool(ours) != bool(theirs):
        ours, theirs = ({"modules": each.get("modules")} for each in (ours, theirs))
    yield from between(MODULES, ours, theirs)


def _activation_of(model: Model) -> str:
    """Anything but a classifier gets one output from CrossEncoder, and that gets a sigmoid."""
    is_classifier = "SequenceClassification" in str(model.config.get("architectures"))
    has_several = is_classifier and flat_fields(model.config).get("num_labels") != 1
    return score_activation(model.folder) or ("Identity" if has_several else "Sigmoid")


def damage_to(side: Model) -> Iterator[Skipped]:
    for name, source in side.folder.files.items():
        # A tokenizer's own file is large, and is read by the library if it matters.
        if name.endswith(".json") and MODEL_FILE.fullmatch(name) and name != TOKENIZER:
            content, damage = read_json(source)
            if damage and content is None:
                yield Skipped(f"the settings of {side.name}", damage.message, failed=True)


def between(file: str, a: Config, b: Config) -> Iterator[SettingDiff]:
    for field in {**a, **b}:
        if a.get(field) != b.get(field):
            effect = next(said for wording, said in _EFFECTS[file] if re.search(wording, field))
            yield SettingDiff(file, field, a.get(field), b.get(field), effect)


def _stated(content: Config) -> Config:
    fields = {f: v for f, v in flat_fields(content).items() if not is_harmless(f)}
    kept = {field: content.get(field) for field in ("id2label", "label_names", "problem_type")}
    return fields | kept | {"model_type": kind_of(content)}


def _of_fields(
    file: str, stated: list[Config], asked: Callable[[], list[Config]], any_kind: bool = False
) -> Found:
    try:
        a, b = asked()
    except Unavailable as reason:
        yield Skipped(f"the defaults of {file}", f"it was compared as it is written: {reason}")
        a, b = stated
    # Two architectures' other fields are not comparable.
    if a.get("model_type") != b.get("model_type") and not any_kind:
        a, b = ({f: v for f, v in each.items() if leaf(f) == "model_type"} for each in (a, b))
    if file == GENERATION_CONFIG and not (a and b) and stated != [a, b]:
        return  # only one of them generates
    # Those of a way of decoding that only one side uses follow from that switch.
    one_sided = {f for f in a.keys() ^ b.keys() if is_for_sampling(f) or is_for_beams(f)}
    if a.get("do_sample") != b.get("do_sample") or a.get("num_beams") != b.get("num_beams"):
        a, b = ({f: v for f, v in each.items() if f not in one_sided} for each in (a, b))
    yield from between(file, a, b)


def _one_sided(file: str, what: str, in_a: bool) -> SettingDiff:
    a, b = ("present", None) if in_a else (None, "present")
    return SettingDiff(file, what, a, b, f"{'B' if in_a else 'A'} has no {what} to load")


def _of_loaded(
    file: str, what: str, a: Model, b: Model, compare: Callable[[Model, Model], Found]
) -> Found:
    refusals: list[str | None] = []
    try:
        for side in (a, b):
            try:
                refusals.append(getattr(side, what) and None)
            except Refused as refusal:
                refusals.append(str(refusal))
        if all(refusals):
            raise Unavailable(f"neither loads ({refusals[0]})")
        if any(refusals):
            x, y = (refusal or "loads" for refusal in refusals)
            yield SettingDiff(file, what, x, y, f"that of {'AB'[not refusals[0]]} does not load")
        else:
            yield from compare(a, b)
    except Unavailable as reason:
        yield Skipped(f"the meaning of the {what}s", str(reason))
        yield SettingDiff(file, what, "one file", "another", "their files differ, in unknown ways")
