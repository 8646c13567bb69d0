"""LoRA under Trainer, with each of the options that change what is saved."""

from trials.adapters import adapter_workflow

_ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
_OPTIONS = {
    "plain": (["llama", "gpt2", "bert", "roberta", "t5"], {}),
    "attention": (["whisper", "bart", "mixtral"], _ATTENTION),
    "all-linear": (["gemma2", "vit"], {"target_modules": "all-linear"}),
    "regex": (["llama"], {"target_modules": r".*\.[01]\.mlp\.(up|down)_proj"}),
    "dora": (["llama"], {"use_dora": True}),
    "rslora": (["qwen3"], {"use_rslora": True}),
    "bias": (["neox"], {"bias": "lora_only"}),
    "patterns": (["llama"], {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"v_proj": 16}}),
    "some-layers": (["llama"], {**_ATTENTION, "layers_to_transform": [0, 2]}),
    "saved-modules": (["llama"], {"modules_to_save": ["lm_head", "embed_tokens"]}),
    "embeddings": (["llama"], {"target_modules": ["embed_tokens", "q_proj"]}),
    "tokens": (["qwen3"], {"trainable_token_indices": [5, 99]}),
    "convolution": (
        ["resnet"],
        {"target_modules": ["convolution"], "modules_to_save": ["classifier", "normalization"]},
    ),
}

WORKFLOWS = [
    adapter_workflow(f"lora/{name}", models, "LoraConfig", r=4, lora_alpha=8, **options)
    for name, (models, options) in _OPTIONS.items()
]
