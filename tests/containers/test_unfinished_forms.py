"""Weights that were saved in a form which only training, or a faulty merger, gives them."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import ckptdiff
from fixtures.writers import tiny
from tests.support import (
    assert_healthy,
    assert_mends,
    assert_not_mended,
    editing_weights,
    finding,
    logits,
    only_v5,
    problems,
    saved,
)

UP = "model.layers.0.mlp.up_proj"


class Injected(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear = linear
        self.lora_down = nn.Linear(linear.in_features, 2, bias=False)
        self.lora_up = nn.Linear(2, linear.out_features, bias=False)


@pytest.mark.parametrize(
    ("wrap", "word"),
    [
        (Injected, "LoRA"),
        (nn.utils.spectral_norm, "spectral"),
        (parametrizations.weight_norm, "parametrization"),
    ],
)
def test_layers_that_are_still_wrapped_are_never_just_renamed(wrap, word):
    model = saved()
    model.model.layers[0].mlp.up_proj = wrap(model.model.layers[0].mlp.up_proj)
    with editing_weights() as weights:
        weights.clear()
        weights.update(model.state_dict())
    assert word in assert_not_mended("layers-wrapped").message


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pruning_that_was_left_on_is_made_permanent(dtype):
    model = tiny(mlp_bias=True).to(dtype)
    layer = model.model.layers[0].mlp.up_proj
    nn.init.normal_(layer.bias)
    pruned = [
        (layer, "weight"),
        (layer, "bias"),
        (model.model.layers[1].self_attn.o_proj, "weight"),
    ]
    for module, name in pruned:
        prune.l1_unstructured(module, name, 0.5)
    model.save_pretrained("ckpt")
    assert problems(ckptdiff.verify("ckpt")) == ["layers-wrapped"]
    assert ckptdiff.repair("ckpt", "out").ok
    for module, name in pruned:
        prune.remove(module, name)
    repaired = type(model).from_pretrained("out", dtype=dtype).state_dict()
    torch.testing.assert_close(repaired, model.state_dict(), rtol=0, atol=0)


def test_a_mask_is_not_applied_to_a_weight_that_the_head_uses_unmasked():
    model = saved(tiny(tie_word_embeddings=True))
    prune.l1_unstructured(model.model.embed_tokens, "weight", 0.5)
    with editing_weights() as weights:
        weights.clear()
        weights.update(model.state_dict())
        del weights["lm_head.weight"]
    assert_not_mended("layers-wrapped")


@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_plain_checkpoint_for_a_model_whose_layers_are_wrapped(wrap):
    plain, model = nn.Sequential(nn.Linear(4, 4)), nn.Sequential(wrap(nn.Linear(4, 4)))
    torch.save(plain.state_dict(), "plain.pt")
    with pytest.raises(RuntimeError) as raised:
        model.load_state_dict(plain.state_dict())
    assert problems(ckptdiff.verify("plain.pt", model)) == ["layers-wrapped"]
    assert problems(ckptdiff.explain(str(raised.value))) == ["layers-wrapped"]


def test_a_module_under_another_name_is_no_gap_in_the_numbers():
    def build(first):
        return nn.Sequential(first, nn.ReLU(), nn.Linear(4, 4))

    torch.save(build(Injected(nn.Linear(4, 4))).state_dict(), "own.pt")
    assert problems(ckptdiff.verify("own.pt", build(nn.Linear(4, 4)))) == ["layers-wrapped"]


@pytest.mark.parametrize("join", [torch.cat, torch.stack, lambda copies: torch.cat(copies, 1)])
def test_copies_of_the_ranks_that_were_joined(join):
    model = saved()
    with editing_weights() as weights:
        weights[f"{UP}.weight"] = join([weights[f"{UP}.weight"]] * 3)
    assert_mends(model, ["tensor-repeated"])


def test_unequal_halves_are_no_copies():
    saved()
    with editing_weights() as weights:
        weights[f"{UP}.weight"] = torch.cat([weights[f"{UP}.weight"], -weights[f"{UP}.weight"]])
    assert_not_mended("shape-mismatch")


def test_a_tied_name_that_was_given_another_tensor():
    model = saved(tiny(tie_word_embeddings=True))
    with editing_weights() as weights:
        weights["lm_head.weight"] = -weights[f"{UP}.weight"]
    assert "tied-copy-wrong" not in problems(ckptdiff.verify("ckpt"))
    with editing_weights() as weights:
        weights["lm_head.weight"] = weights[f"{UP}.weight"]
    assert_mends(model, ["tied-copy-wrong"])


@only_v5
@pytest.mark.parametrize("against", [None, "base"])
def test_a_merge_that_selected_no_layers(against):
    saved(folder="base")
    saved(tiny(num_hidden_layers=0))
    assert "no layer is stored" in assert_not_mended("config-invalid", against=against).message


@pytest.mark.parametrize(("decay", "lags"), [(0.999, True), (0.5, False)])
def test_an_average_that_has_hardly_left_its_start(decay, lags):
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8))
    swa = torch.optim.swa_utils
    average = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(decay))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(20):
        average.update_parameters(model)
        model(torch.arange(8.0)).square().sum().backward()
        optimizer.step()
    torch.save({"state_dict": model.state_dict(), "ema": average.module.state_dict()}, "own.pt")
    assert problems(ckptdiff.verify("own.pt", model)) == ["ema-lags"] * lags


def test_an_adapter_without_its_config_beside_full_weights():
    saved()
    assert_healthy()
    torch.save({f"{UP}.lora_A.weight": torch.ones(2, 4)}, "ckpt/adapter_model.bin")
    assert "ignores it" in finding(ckptdiff.verify("ckpt"), "adapter-beside-weights").message


def test_a_policy_beside_the_heads_that_trained_it():
    model = saved(saved(), "base")
    with editing_weights() as weights:
        own = dict(weights)
        weights.clear()
        weights |= {f"base_model.{name}": tensor for name, tensor in own.items()}
        weights |= {f"frozen_head.{n}": t for n, t in own.items() if "layers.1" in n}
    assert problems(ckptdiff.verify("ckpt")) == ["wrapper-prefix", "tensor-unexpected"]
    assert ckptdiff.repair("ckpt", "out").ok
    assert torch.equal(
        logits(type(model).from_pretrained("out")), logits(type(model).from_pretrained("base"))
    )


def test_a_stack_of_experts_that_was_transposed():
    experts = torch.randn(4, 32, 32, generator=torch.Generator().manual_seed(0))
    result = ckptdiff.compare({"experts": experts}, {"experts": experts.mT.contiguous()})
    assert "transposed" in str(result)


def test_position_numbers_that_a_merge_blended():
    right = torch.arange(77)[None]
    save_file({"text.position_ids": right * 0.05 + right * 0.95}, "merged.safetensors")
    assert not torch.equal(load_file("merged.safetensors")["text.position_ids"].long(), right)
    assert ckptdiff.repair("merged.safetensors", "out.safetensors").applied
    assert torch.equal(load_file("out.safetensors")["text.position_ids"], right)


def test_an_optimizer_whose_scheduler_was_not_saved():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, "own.pt")
    assert problems(ckptdiff.verify("own.pt", model)) == ["resume-loses-state"]
    torch.save(state | {"more": {"lr": scheduler.state_dict()}}, "own.pt")
    assert problems(ckptdiff.verify("own.pt", model)) == []


def test_a_tied_head_that_is_empty_beside_a_whole_embedding():
    model = saved(tiny(tie_word_embeddings=True))
    with editing_weights() as weights:
        weights["lm_head.weight"] = torch.empty(0)
    assert_mends(model, ["tied-copy-wrong"])


def test_a_layer_that_may_have_been_tiled_on_purpose_is_not_cut():
    model = nn.Conv2d(1, 4, 3, bias=False)
    torch.save({"weight": model.weight.detach().repeat(1, 3, 1, 1) / 3}, "own.pt")
    assert problems(ckptdiff.verify("own.pt", model)) == ["tensor-repeated"]
    assert ckptdiff.repair("own.pt", "out.pt", model).output is None


def test_a_frozen_reference_beside_the_policy_is_not_held_against_training():
    base, policy = saved(folder="base"), tiny()
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter += 0.001
    torch.save(nn.ModuleDict({"model": policy, "ref_model": base}).state_dict(), "both.pt")
    assert "not-by-training" not in problems(ckptdiff.verify("both.pt", "base"))
