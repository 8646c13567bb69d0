"""What happens to a folder's small files. The current folder has `ckpt` and `base`."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch.nn.utils import prune
from transformers import AutoModel, AutoModelForCausalLM

from fixtures.small_files import BYTES, LABELS, byte_tokenizer

CKPT = Path("ckpt")
CHATS = ("chat, tokens added", "chat")
TEXT = (*CHATS, "classifier")


@dataclass(frozen=True)
class Accident:
    models: tuple[str, ...]
    happen: Callable[[], object]
    rule: str | None = None  # that must be found beside the base; None if it does no harm
    shows_alone: bool = False


def edit(name: str, change: Callable[[dict[str, Any]], object]) -> None:
    content = json.loads((CKPT / name).read_text())
    change(content)
    (CKPT / name).write_text(json.dumps(content))


def setting(name: str, **fields: Any) -> Callable[[], None]:
    return lambda: edit(name, lambda content: content.update(fields))


def losing(*patterns: str) -> Callable[[], object]:
    return lambda: [path.unlink() for pattern in patterns for path in list(CKPT.glob(pattern))]


def _wrapping(around: str) -> Callable[[], None]:
    step = json.loads(byte_tokenizer(around).backend_tokenizer.to_str())["post_processor"]
    return setting("tokenizer.json", post_processor=step)


def _foreign_tokenizer() -> None:
    other = {token: 3 + number for number, token in enumerate(reversed(BYTES))}
    edit("tokenizer.json", lambda content: content["model"]["vocab"].update(other))


def _tokenizer_of_the_base() -> None:
    for path in Path("base").glob("tokenizer*"):
        shutil.copy(path, CKPT)


def _template_cut_short() -> None:
    path = CKPT / "chat_template.jinja"
    path.write_text(path.read_text()[:-8])


def _template_moved() -> None:
    path = CKPT / "chat_template.jinja"
    setting("tokenizer_config.json", chat_template="{# moved #}" + path.read_text())()
    path.unlink()


def _rope_as_4_spells_it() -> None:
    edit("config.json", lambda c: c.update(rope_theta=c.pop("rope_parameters")["rope_theta"]))


def _named_after_fsdp() -> None:
    edit("config.json", lambda c: c.update(architectures=[f"FSDP{c['architectures'][0]}"]))


def _weights() -> dict[str, Any]:
    return {name: t.clone() for name, t in load_file(CKPT / "model.safetensors").items()}


def _store(weights: dict[str, Any]) -> None:
    save_file(weights, CKPT / "model.safetensors", {"format": "pt"})


def _rows_left_at_the_mean() -> None:
    weights = _weights()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name][-2:] = weights[name][:-2].mean(0)
    _store(weights)


def _copies_joined() -> None:
    weights = _weights()
    name = "model.layers.0.self_attn.o_proj.weight"
    weights[name] = weights[name].repeat(2, 1)
    _store(weights)


def _pruning_left_on() -> None:
    model = AutoModelForCausalLM.from_pretrained(CKPT)
    layer = prune.l1_unstructured(model.model.layers[0].self_attn.o_proj, "weight", 0.5)
    model.save_pretrained("pruned")
    prune.remove(layer, "weight")  # the model that the user has is the pruned one
    model.save_pretrained("permanent")
    shutil.copy("permanent/model.safetensors", "trained")
    shutil.copy("pruned/model.safetensors", CKPT)  # last, as the model's weights are mapped from it


def _saved_without_head() -> None:
    AutoModel.from_pretrained(CKPT).save_pretrained("bare")
    shutil.copytree("bare", CKPT, dirs_exist_ok=True)


def _saved_with_value_head() -> None:
    weights = {f"policy.{n}": t for n, t in _weights().items()}
    weights |= {f"frozen_head.{n}": t.clone() for n, t in weights.items() if "layers.1" in n}
    _store(weights)


def _no_layers_selected() -> None:
    weights = _weights()
    kept = {name: tensor for name, tensor in weights.items() if ".layers." not in name}
    _store(kept)
    setting("config.json", num_hidden_layers=0)()


def _labels(names: list[str], first: int = 0) -> dict[str, Any]:
    numbered = dict(enumerate(names, first))
    return {"id2label": numbered, "label2id": {name: n for n, name in numbered.items()}}


_CONFIG, _GENERATION, _PROCESSOR = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
)
_MEDIA = ("listener", "viewer")
ACCIDENTS = {
    "none": Accident((*TEXT, *_MEDIA), lambda: None),
    "template moved": Accident(CHATS, _template_moved),
    "rope respelled": Accident(CHATS, _rope_as_4_spells_it),
    "default written out": Accident(CHATS, setting(_GENERATION, num_beams=1, top_k=50)),
    "dropout changed": Accident(("classifier",), setting(_CONFIG, hidden_dropout_prob=0.3)),
    "activation changed": Accident(TEXT, setting(_CONFIG, hidden_act="relu"), "config-differs"),
    "tokenizer lost": Accident(
        (*TEXT, "listener"), losing("tokenizer*", "vocab*", "chat_*"), "tokenizer-missing"
    ),
    "foreign tokenizer": Accident(CHATS, _foreign_tokenizer, "tokenizer-mismatch"),
    "the base's tokenizer": Accident(CHATS[:1], _tokenizer_of_the_base, "tokenizer-mismatch", True),
    "end token appended": Accident(CHATS, _wrapping("<s> $A </s>"), "tokenizer-appends-eos", True),
    "start token lost": Accident(CHATS, _wrapping("$A"), "start-token-lost"),
    "casing kept": Accident(
        ("classifier",), setting("tokenizer_config.json", do_lower_case=False), "tokenizer-differs"
    ),
    "tokenizer unreadable": Accident(
        CHATS, setting("tokenizer.json", normalizer={"type": "New"}), "tokenizer-invalid", True
    ),
    "template lost": Accident(CHATS[1:], losing("chat_*"), "chat-template-missing"),
    "template cut short": Accident(CHATS, _template_cut_short, "chat-template-invalid", True),
    "turn's end not listed": Accident(
        CHATS, setting(_GENERATION, eos_token_id=2), "eos-not-stopped", True
    ),
    "new rows untrained": Accident(CHATS, _rows_left_at_the_mean, "token-untrained", True),
    "generation config lost": Accident(("chat",), losing(_GENERATION), "generation-config-missing"),
    "languages lost": Accident(
        ("listener",), losing(_GENERATION), "generation-config-missing", True
    ),
    "the wrapper's class name": Accident(CHATS[1:], _named_after_fsdp, "class-mismatch", True),
    "the ranks' copies joined": Accident(CHATS[1:], _copies_joined, "tensor-repeated", True),
    "pruning left on": Accident(CHATS[1:], _pruning_left_on, "layers-wrapped", True),
    "saved without its head": Accident(CHATS[1:], _saved_without_head, "class-mismatch"),
    "saved with a value head": Accident(CHATS[1:], _saved_with_value_head, "wrapper-prefix", True),
    "no layers selected": Accident(CHATS[1:], _no_layers_selected, "config-invalid", True),
    "processor lost": Accident(_MEDIA, losing(_PROCESSOR), "processor-missing"),
    "other mel bins": Accident(
        ("listener",), setting(_PROCESSOR, feature_size=32), "processor-mismatch", True
    ),
    "other image size": Accident(
        ("viewer",), setting(_PROCESSOR, size=48), "processor-mismatch", True
    ),
    "other normalisation": Accident(
        ("viewer",), setting(_PROCESSOR, do_normalize=False), "processor-differs"
    ),
    "labels from 1": Accident(
        ("classifier",), setting(_CONFIG, **_labels(LABELS, 1)), "label-map-invalid", True
    ),
    "labels reordered": Accident(
        ("classifier",), setting(_CONFIG, **_labels(LABELS[::-1])), "label-order"
    ),
    "one label map reordered": Accident(
        ("classifier",),
        setting(_CONFIG, id2label=_labels(LABELS[::-1])["id2label"]),
        "label-order",
        True,
    ),
}
