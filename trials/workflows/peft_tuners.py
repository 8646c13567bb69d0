"""PEFT's other tuners under Trainer."""

from trials.adapters import adapter_workflow

_ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
_PROMPT = {"num_virtual_tokens": 4}
_TUNERS = {
    "IA3": ("t5", {}),
    "AdaLora": ("llama", {**_ATTENTION, "init_r": 4, "target_r": 2, "total_step": 10}),
    "LoHa": ("llama", {**_ATTENTION, "r": 4}),
    "LoKr": ("qwen3", {**_ATTENTION, "r": 2}),
    "OFT": ("llama", {**_ATTENTION, "oft_block_size": 8}),
    "Vera": ("llama", {**_ATTENTION, "r": 8}),
    "FourierFT": ("gemma2", {**_ATTENTION, "n_frequency": 16}),
    "LNTuning": ("llama", {}),
    "PromptTuning": ("gpt2", _PROMPT),
    "PrefixTuning": ("llama", _PROMPT),
    "PromptEncoder": ("bert", {**_PROMPT, "encoder_hidden_size": 16}),
}

WORKFLOWS = [
    adapter_workflow(f"tuner/{name.lower()}", [model], f"{name}Config", **options)
    for name, (model, options) in _TUNERS.items()
]
