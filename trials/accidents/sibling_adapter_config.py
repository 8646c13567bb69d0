"""The adapter's config is that of another run of the same sweep."""

from typing import Any

from trials.scene import Scene

ORDER = 40


def happen(scene: Scene) -> str:
    config = scene.read_json("adapter_config.json")
    options: list[dict[str, Any]] = [
        {name: config[name] * 2}
        for name in ("r", "lora_alpha", "num_virtual_tokens", "n_frequency", "oft_block_size")
        if config.get(name)
    ]
    if config["peft_type"] == "LORA":
        options.append({"r": config["r"] * 2, "lora_alpha": config["lora_alpha"] * 2})
        options += [{name: not config[name]} for name in ("use_dora", "use_rslora")]
    if isinstance(targets := config.get("target_modules"), list):
        options.append({"target_modules": sorted({*targets, "k_proj"})})
        options += [{"target_modules": sorted(targets)[1:]}] if targets[1:] else []
    lists = ("modules_to_save", "trainable_token_indices", "layers_to_transform")
    options += [{name: None} for name in lists if config.get(name)]
    return scene.edit_json("adapter_config.json", scene.choose(options))
