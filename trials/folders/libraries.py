"""What happens to the folders of sentence-transformers, diffusers and timm."""

import re
import shutil
from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fixtures import libraries
from trials.folders.small_files import CKPT, Accident, edit, losing, setting

NEEDS = {
    "embedder": "sentence_transformers",
    "pipeline": "diffusers",
    "lora": "diffusers",
    "timm": "timm",
}
_DENSE, _UNET = "2_Dense/model.safetensors", "unet/diffusion_pytorch_model.safetensors"
_LORA = "pytorch_lora_weights.safetensors"


def _rewriting(file: str, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Callable[[], None]:
    def happen() -> None:
        with safe_open(CKPT / file, "pt") as opened:
            metadata = opened.metadata()
        tensors = {name: tensor.clone() for name, tensor in load_file(CKPT / file).items()}
        save_file(change(tensors), CKPT / file, metadata)

    return happen


def _renaming(file: str, old: str, new: str) -> Callable[[], None]:
    return _rewriting(file, lambda held: {re.sub(old, new, n): t for n, t in held.items()})


def _filling(file: str, wording: str, value: float) -> Callable[[], None]:
    return _rewriting(
        file, lambda held: {n: t.fill_(value) if wording in n else t for n, t in held.items()}
    )


def _without(file: str, wording: str) -> Callable[[], None]:
    return _rewriting(file, lambda held: {n: t for n, t in held.items() if wording not in n})


def _cutting(file: str) -> Callable[[], object]:
    return lambda: (CKPT / file).write_bytes((CKPT / file).read_bytes()[:-100])


def _removing(folder: str) -> Callable[[], None]:
    return lambda: shutil.rmtree(CKPT / folder)


def _partly_respelled(held: dict[str, Any]) -> dict[str, Any]:
    def older(name: str) -> str:
        return name.replace("lora_A", "lora.down").replace("lora_B", "lora.up")

    return {older(name) if "to_q" in name else name: tensor for name, tensor in held.items()}


def _variant_of_the_base() -> None:
    libraries.pipeline().unet.half().save_pretrained(CKPT / "unet", variant="fp16")


def _lora_left_inside() -> None:
    import peft

    model = libraries.unet()
    model.load_state_dict(load_file(CKPT / _UNET))
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    model.save_pretrained(CKPT / "unet")


def _for_another_base(held: dict[str, Any]) -> dict[str, Any]:
    return {n: torch.ones(2, 24) if "attn2.to_k.lora_A" in n else t for n, t in held.items()}


def _as_kohya(held: dict[str, Any]) -> dict[str, Any]:
    spelled = {}
    for name, tensor in held.items():
        module, factor, _ = name.rsplit(".", 2)
        stem = f"lora_{module.replace('.', '_')}"
        spelled[f"{stem}.lora_{'down' if factor == 'lora_A' else 'up'}.weight"] = tensor
        spelled[f"{stem}.alpha"] = torch.tensor(4.0)
    return spelled


def _saved_as_kohya() -> None:
    held = {name: tensor.clone() for name, tensor in load_file(CKPT / _LORA).items()}
    save_file(_as_kohya(held), CKPT / _LORA)


def _metadata_dropped() -> None:
    save_file({n: t.clone() for n, t in load_file(CKPT / _LORA).items()}, CKPT / _LORA)


def _nested(section: str, **fields: Any) -> Callable[[], None]:
    return lambda: edit("config.json", lambda config: config[section].update(fields))


def _of(kind: str, accidents: dict[str, tuple[Any, ...]]) -> dict[str, Accident]:
    return {
        f"{kind}, {name}": Accident((kind,), *rest)
        for name, rest in {"none": (lambda: None,), **accidents}.items()
    }


_NAN = float("nan")
_PROMPTS = "config_sentence_transformers.json"
_OLD_POOLING = '{"word_embedding_dimension": 32, "pooling_mode_cls_token": true}'
ACCIDENTS = {
    **_of(
        "embedder",
        {
            "older spelling": (lambda: (CKPT / "1_Pooling/config.json").write_text(_OLD_POOLING),),
            "empty folder dropped": (_removing("3_Normalize"),),
            "NaN": (_filling(_DENSE, "weight", _NAN), "non-finite", True),
            "cut short": (_cutting(_DENSE), "file-truncated", True),
            "dense lost": (_removing("2_Dense"), "file-missing", True),
            "dense weights lost": (losing(_DENSE), "file-missing", True),
            "pooling lost": (_removing("1_Pooling"), "file-missing", True),
            "list lost": (losing("modules.json"), "modules-missing", True),
            "list cut short": (_cutting("modules.json"), "invalid-json", True),
            "prompts lost": (losing(_PROMPTS), "modules-differ"),
            "default prompt unknown": (
                setting(_PROMPTS, default_prompt_name="x"),
                "parts-mismatch",
                True,
            ),
            "other pooling": (
                setting("1_Pooling/config.json", pooling_mode="max"),
                "modules-differ",
            ),
            "two poolings": (
                setting("1_Pooling/config.json", pooling_mode=["cls", "max"]),
                "parts-mismatch",
                True,
            ),
            "size edited": (
                setting("2_Dense/config.json", out_features=4),
                "config-mismatch",
                True,
            ),
            "wrapper left on": (_renaming(_DENSE, "^", "module."), "wrapper-prefix", True),
        },
    ),
    **_of(
        "pipeline",
        {
            "NaN": (_filling(_UNET, "conv_in.weight", _NAN), "non-finite", True),
            "cut short": (_cutting(_UNET), "file-truncated", True),
            "tensor lost": (_without(_UNET, "conv_out.weight"), "tensor-missing", True),
            "compiled": (_renaming(_UNET, "^", "_orig_mod."), "wrapper-prefix", True),
            "channels edited": (
                setting("unet/config.json", in_channels=9),
                "config-mismatch",
                True,
            ),
            "widths edited": (
                setting("unet/config.json", cross_attention_dim=24),
                "config-mismatch",
                True,
            ),
            "activation edited": (setting("unet/config.json", act_fn="relu"), "config-differs"),
            "component lost": (_removing("vae"), "file-missing", True),
            "vocabulary lost": (losing("tokenizer/tokenizer.json"), "file-missing", True),
            "config lost": (losing("unet/config.json"), "file-missing", True),
            "main weights lost": (losing(_UNET), "file-missing", True),
            "scheduler lost": (_removing("scheduler"), "file-missing", True),
            "index lost": (losing("model_index.json"), "file-missing", True),
            "other prediction": (
                setting("scheduler/scheduler_config.json", prediction_type="v_prediction"),
                "config-differs",
            ),
            "other text encoder": (
                lambda: libraries.text_encoder(24).save_pretrained(CKPT / "text_encoder"),
                "parts-mismatch",
                True,
            ),
            "stale variant": (_variant_of_the_base, "competing-weights", True),
            "LoRA left inside": (_lora_left_inside, "adapter-saved-as-model", True),
        },
    ),
    **_of(
        "lora",
        {
            "as kohya spells it": (_saved_as_kohya,),
            "untrained": (_filling(_LORA, "lora_B", 0), "adapter-untrained", True),
            "alpha lost": (_metadata_dropped, "adapter-alpha-unrecorded", True),
            "no component": (_renaming(_LORA, r"^unet\.", ""), "lora-keys-ignored", True),
            "PEFT's prefix": (
                _renaming(_LORA, r"^unet\.", "base_model.model."),
                "lora-keys-ignored",
                True,
            ),
            "two spellings": (_rewriting(_LORA, _partly_respelled), "lora-keys-ignored", True),
            "some keys astray": (_renaming(_LORA, "mid_block", "middle"), "lora-keys-ignored"),
            "another base": (_rewriting(_LORA, _for_another_base), "lora-other-base"),
        },
    ),
    **_of(
        "timm",
        {
            "saved under DDP": (_renaming("model.safetensors", "^", "module."),),
            "class count": (setting("config.json", num_classes=10), "config-invalid", True),
            "the base's config": (
                lambda: shutil.copy("base/config.json", CKPT),
                "config-mismatch",
                True,
            ),
            "input size": (_nested("model_args", img_size=64), "config-mismatch", True),
            "normalisation": (_nested("pretrained_cfg", mean=[0.1] * 3), "config-differs"),
            "head lost": (_without("model.safetensors", "head."), "tensor-missing", True),
        },
    ),
}
