"""The ways in which the config of a model differs from that of a relative."""

from typing import Any

Changes = dict[str, Any]

_DEPTHS = ("num_hidden_layers", "n_layer", "num_layers", "encoder_layers", "decoder_layers")
_WIDTHS = ("hidden_size", "n_embd", "d_model", "intermediate_size", "d_ff", "decoder_ffn_dim")
_COUNTS = ("vocab_size", "n_positions", "max_position_embeddings", "num_local_experts")
_HEADS = ("num_attention_heads", "n_head", "num_heads", "decoder_attention_heads")
_EPSILONS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon")


def other_sizes(config: Changes) -> list[Changes]:
    changes: list[Changes] = []
    for name in config.keys() & _DEPTHS:
        for depth in (config[name] - 1, config[name] + 1):
            kinds = config.get("layer_types")
            changes.append({name: depth, **({"layer_types": (kinds * 2)[:depth]} if kinds else {})})
    changes += [{name: config[name] * 2} for name in config.keys() & _WIDTHS]
    for name in config.keys() & _COUNTS:
        changes += [{name: config[name] + config[name] // 4}, {name: config[name] * 3 // 4}]
    if "id2label" in config:
        labels = {str(n): f"LABEL_{n}" for n in range(len(config["id2label"]) + 2)}
        changes.append({"id2label": labels, "label2id": {v: int(k) for k, v in labels.items()}})
    if "tie_word_embeddings" in config:
        changes.append({"tie_word_embeddings": not config["tie_word_embeddings"]})
    return sorted(changes, key=str)


def other_behaviour(config: Changes) -> list[Changes]:
    """Differences that leave most shapes, or all, as they are."""
    changes: list[Changes] = [{name: 0.01} for name in config.keys() & _EPSILONS]
    changes += [{name: "relu"} for name in config.keys() & {"hidden_act", "activation_function"}]
    if rope := config.get("rope_parameters"):
        changes.append({"rope_parameters": {**rope, "rope_theta": 500.0}})
    for name in config.keys() & _HEADS:
        more = {each: config[each] * 2 for each in (name, "num_key_value_heads") if each in config}
        changes.append(more | {n: config[n] // 2 for n in ("head_dim", "d_kv") if n in config})
    return sorted(changes, key=str)
