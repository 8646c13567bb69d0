"""Quantized models: the real writers' files, and formats packed here by their specifications."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import ckptdiff
from ckptdiff.convert.quantized import QUANTIZED
from ckptdiff.loaders import open_checkpoint
from fixtures.writers import tiny
from tests.support import (
    FIXTURES,
    config_of,
    edit_config,
    editing_weights,
    finding,
    only_v5,
    problems,
    rename_weights,
    saved,
    weights_of,
)

FOLDER = FIXTURES / "quantized"
SOURCE = FOLDER / "source"
MOVED = ["gptq", "smoothed", "rotated"]
NAMES = sorted(path.stem for path in FOLDER.glob("*.safetensors"))
LAYOUTS = [name for name in NAMES if name.endswith("-layout")]
DOWN = "model.layers.0.mlp.down_proj"


def decoded(folder, name=f"{DOWN}.weight"):
    checkpoint = open_checkpoint(folder)
    tensor = QUANTIZED.convert(checkpoint.part().tensors, checkpoint.config or {}, None).tensors[
        name
    ]
    values = torch.from_numpy(tensor.array())
    assert torch.equal(torch.from_numpy(tensor.values(77, 333)), values.flatten()[77:333])
    return values


def copied(name):
    shutil.copytree(FOLDER / name, "ckpt")
    return config_of("ckpt").get("quantization_config")


@pytest.mark.parametrize("name", LAYOUTS)
def test_decoded_values_are_those_that_auto_round_packed(name):
    """It rounds in bfloat16, and then saves its scales in another dtype."""
    (theirs,) = load_file(FOLDER / f"{name}.safetensors").values()
    torch.testing.assert_close(decoded(FOLDER / name), theirs, rtol=2**-6, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in LAYOUTS])
def test_decoded_values_are_the_librarys_own(name):
    (theirs,) = load_file(FOLDER / f"{name}.safetensors").values()
    in_bfloat16 = torch.equal(theirs, theirs.bfloat16().float())  # as most of them return it
    ours = decoded(FOLDER / name)
    torch.testing.assert_close(
        ours.bfloat16().float() if in_bfloat16 else ours, theirs, rtol=1e-6, atol=0
    )


@pytest.mark.parametrize("name", [name for name in NAMES if name not in MOVED])
def test_a_rounded_model_is_faithful(name):
    result = ckptdiff.verify(FOLDER / name, source=SOURCE, strict=True)
    assert result.ok and result.source.faithful, result
    rows = [
        row for row in ckptdiff.compare(FOLDER / name, SOURCE).tensors if row.status != "identical"
    ]
    # auto-round also stores the five other tensors in 16 bits.
    quantized = [row for row in rows if "_proj" in row.name]
    assert len(quantized) == 7 and {row.pattern.kind for row in quantized} == {"rounding"}
    assert len(rows) == 7 or name.endswith("-layout")


@pytest.mark.parametrize("name", MOVED)
def test_weights_moved_on_purpose_are_left_to_a_run(name):
    result = ckptdiff.verify(FOLDER / name, source=SOURCE)
    assert result.ok and problems(result) == ["source-undecided"] and result.source.faithful is None
    assert str(result).count("--run") > 1
    result = ckptdiff.verify(FOLDER / name, source=SOURCE, run=True, strict=True)
    assert result.ok and result.source.faithful and result.behaviour.kl < 0.01


def test_a_run_finds_what_a_rotation_hides():
    copied("rotated")
    with editing_weights() as weights:  # as if the head had been left out of the rotation
        weights["lm_head.weight"] = weights_of(SOURCE)["lm_head.weight"]
    assert ckptdiff.verify("ckpt", source=SOURCE).source.faithful is None
    assert problems(ckptdiff.verify("ckpt", source=SOURCE, run=True)) == ["source-differs"]


def test_two_sides_packed_alike_keep_their_stored_rows():
    result = ckptdiff.compare(FOLDER / "w4", FOLDER / "gptq")
    assert f"{DOWN}.weight_packed" in {row.name for row in result.tensors}


def scales(change):
    def edit(weights):
        for name in [name for name in weights if name.endswith("_scale")]:
            weights.update(change(name, weights.pop(name)))

    return edit


@pytest.mark.parametrize(
    ("name", "edit", "rule", "word"),
    [
        ("fp8-channel", scales(lambda n, t: {}), "quantization-mismatch", "lost the scales"),
        ("w4", scales(lambda n, t: {}), "quantization-mismatch", "lost the scales"),
        ("torchao-int8", scales(lambda n, t: {}), "quantization-mismatch", "lost the scales"),
        ("fp8-channel", scales(lambda n, t: {f"{n}_inv": t}), "quantization-mismatch", "_inv"),
        ("w4", scales(lambda n, t: {f"{n}s": t}), "quantization-mismatch", "other names"),
        ("w4", scales(lambda n, t: {n: t[:-1]}), "quantization-mismatch", "does not fit"),
        ("fp8-block", scales(lambda n, t: {n: 1 / t}), "scales-wrong", "inverses"),
        ("w4", scales(lambda n, t: {n: t * 0 + 1}), "scales-wrong", "all 1"),
        ("fp8-tensor", scales(lambda n, t: {n: t * t}), "scales-wrong", "never"),
        ("w4", lambda w: w[f"{DOWN}.weight_scale"].zero_(), "scales-wrong", "all zero"),
        ("bnb-int8", lambda w: w[f"{DOWN}.SCB"].zero_(), "scales-wrong", "all zero"),
    ],
)
def test_faulty_scales_need_no_source(name, edit, rule, word):
    copied(name)
    with editing_weights() as weights:
        edit(weights)
    result = ckptdiff.verify("ckpt")
    assert problems(result) == [rule] and word in finding(result, rule).message


@pytest.mark.parametrize(
    ("name", "ignore", "symmetric", "word"),
    [
        ("w4", [], True, "lm_head.weight is not quantized"),
        ("w4", ["lm_head", "re:.*down_proj$"], True, "ignore list names it"),
        ("w4", ["lm_head"], False, "no zero points"),
        ("w4-asymmetric", ["lm_head"], True, "zero points are dropped"),
    ],
)
def test_a_scheme_that_contradicts_the_tensors(name, ignore, symmetric, word):
    section = copied(name) | {"ignore": ignore}
    section["config_groups"]["group_0"]["weights"]["symmetric"] = symmetric
    edit_config(quantization_config=section)
    assert word in finding(ckptdiff.verify("ckpt"), "quantization-mismatch").message


@pytest.mark.parametrize("name", ["torchao-int8", "nf4", "w4", "fp8-channel"])
def test_a_lost_quantization_config(name):
    copied(name)
    edit_config(drop=["quantization_config"])
    assert problems(ckptdiff.verify("ckpt")) == ["quantization-mismatch"]


@pytest.mark.parametrize("name", ["w4", "nf4"])
def test_a_repeated_segment_is_taken_out_of_every_piece(name):
    copied(name)
    rename_weights(lambda each: each.replace("layers.", "layers.layers."))
    assert "layers is repeated" in finding(ckptdiff.verify("ckpt"), "key-renamed").message
    assert ckptdiff.repair("ckpt", "out").ok and ckptdiff.compare("out", FOLDER / name).ok


def words(numbers, order=range(8)):
    """Eight 4-bit numbers to a word, along the last axis."""
    grouped = numbers.long().reshape(len(numbers), -1, 8)[..., list(order)]
    return (grouped << 4 * torch.arange(8)).sum(-1).to(torch.int32)


@pytest.mark.parametrize("method", ["gptq", "gptq_v2", "awq"])
def test_gptq_and_awq_by_their_specifications(method):
    copied("source")
    with editing_weights() as weights:
        weight = weights.pop(f"{DOWN}.weight").float().T
        group = torch.arange(128) // 32
        group = group[torch.randperm(128)] if method == "gptq" else group  # desc_act
        steps = torch.stack([weight[group == n].abs().amax(0) / 7 for n in range(4)]).half()
        zeros = torch.randint(7, 9, steps.shape)
        numbers = (weight / steps[group]).round() + zeros[group]
        if method == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            pieces = {"qweight": words(numbers, order), "qzeros": words(zeros, order)}
        else:
            pieces = {"qweight": words(numbers.T).T, "g_idx": group.int()}
            pieces["qzeros"] = words(zeros - int(method == "gptq"))
        weights.update({f"{DOWN}.{n}": t for n, t in (pieces | {"scales": steps}).items()})
    form = {} if method == "awq" else {"checkpoint_format": method}
    edit_config(
        quantization_config={"quant_method": method[:4], "bits": 4, "group_size": 32} | form
    )
    assert torch.equal(decoded("ckpt"), ((numbers - zeros[group]) * steps[group]).T)
    assert ckptdiff.verify("ckpt", source=SOURCE).source.faithful


def test_gptq_in_short_words_and_in_both_formats_is_one_model():
    """The first format takes 1 from a whole word of zero points, so that a 0 borrows."""
    numbers, zeros = torch.randint(16, (64, 128)), torch.randint(3, (4, 64))
    for folder, form, lowered in (("first", "gptq", 0x11111111), ("v2", "gptq_v2", 0)):
        shutil.copytree(SOURCE, folder)
        pieces = {"qweight": words(numbers), "qzeros": (words(zeros).long() - lowered).int()}
        if folder == "v2":
            pieces = {name: piece.view(torch.int16) for name, piece in pieces.items()}
        pieces |= {"qweight": pieces["qweight"].T, "scales": torch.full((4, 64), 0.01).half()}
        with editing_weights(folder) as weights:
            del weights[f"{DOWN}.weight"]
            weights.update({f"{DOWN}.{name}": piece for name, piece in pieces.items()})
        section = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
        edit_config(folder, quantization_config=section | {"checkpoint_format": form})
        assert problems(ckptdiff.verify(folder)) == []
    assert ckptdiff.compare("first", "v2").same_weights


def test_block_fp8_whose_blocks_do_not_divide_the_shape():
    copied("source")
    with editing_weights() as weights:
        steps = torch.rand(2, 3) * 1e-3 + 1e-3
        spread = steps.repeat_interleave(48, 0).repeat_interleave(48, 1)[:64, :128]
        numbers = (weights[f"{DOWN}.weight"] / spread).to(torch.float8_e4m3fn)
        weights.update({f"{DOWN}.weight": numbers, f"{DOWN}.weight_scale_inv": steps})
    edit_config(quantization_config={"quant_method": "fp8", "weight_block_size": [48, 48]})
    assert torch.equal(decoded("ckpt"), numbers.float() * spread)
    assert ckptdiff.verify("ckpt", source=SOURCE).source.faithful


@only_v5
def test_mxfp4_decodes_as_transformers_does():
    from safetensors.torch import save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    exponents = torch.randint(118, 126, (3, 10, 2), dtype=torch.uint8)
    save_file({"up_blocks": blocks, "up_scales": exponents}, "experts.safetensors")
    theirs = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32)
    assert torch.equal(decoded("experts.safetensors", "up"), theirs)


def test_what_cannot_be_decoded_is_never_called_faithful_or_the_same():
    copied("source")
    with editing_weights() as weights:
        weights[f"{DOWN}.weight"] = torch.zeros(64, 32, dtype=torch.uint8)
    edit_config(quantization_config={"quant_method": "hqq"})
    result = ckptdiff.verify("ckpt", source=SOURCE)
    assert result.source.faithful is None and any(DOWN in each.check for each in result.skipped)
    assert not ckptdiff.compare("ckpt", SOURCE).ok


def test_codes_that_are_stored_as_floats_are_not_scanned():
    copied("nf4")
    with editing_weights() as weights:
        codes = weights[f"{DOWN}.weight"].reshape(-1, 2).view(torch.bfloat16)
        assert codes.isnan().any()
        weights[f"{DOWN}.weight"] = codes
    assert ckptdiff.verify("ckpt", source=SOURCE, strict=True).source.faithful


def test_an_outlier_in_a_conv1d_layer_coarsens_its_stored_row():
    model = tiny("GPT2LMHeadModel", n_embd=64)
    model.transformer.h[0].mlp.c_fc.weight.data[5, :40] = 3
    model.transformer.h[0].mlp.c_fc.weight.data[6, :40] = 0
    model.transformer.h[0].mlp.c_fc.weight.data[7:, 40:] *= 0.01
    for folder in ("source", "ckpt"):
        saved(model, folder)
    with editing_weights() as weights:  # as bitsandbytes stores it
        weight = weights["transformer.h.0.mlp.c_fc.weight"].T
        peaks = weights["transformer.h.0.mlp.c_fc.SCB"] = weight.abs().amax(1)
        weights["transformer.h.0.mlp.c_fc.weight"] = (127 * weight / peaks[:, None]).round().char()
    edit_config(quantization_config=config_of(FOLDER / "bnb-int8")["quantization_config"])
    assert ckptdiff.verify("ckpt", source="source").source.faithful


@pytest.mark.parametrize("name", MOVED)
def test_what_a_quantizer_does_on_purpose_is_not_held_against_training(name):
    assert not problems(ckptdiff.verify(FOLDER / name, SOURCE))


@pytest.mark.parametrize("other", [1.0, 2.0])
def test_global_scales_of_layers_that_servers_fuse(other):
    found = {"mlp.gate_proj": 1.0, "mlp.up_proj": other, "mlp.down_proj": 3.0}
    torch.save({f"{n}.weight_scale_2": torch.tensor(v) for n, v in found.items()}, "fp4.pt")
    assert ("fused-scales-differ" in problems(ckptdiff.verify("fp4.pt"))) == (other != 1)


@pytest.mark.parametrize(
    ("number", "point", "form", "wrong"),
    [(5, 7, "gptq", False), (5, 8, "gptq_v2", False), (5, 8, "gptq", True), (0, 7, "gptq", True)],
)
def test_packed_integers_that_are_empty_or_one_step_off(number, point, form, wrong):
    copied("source")
    with editing_weights() as weights:
        for layer in (DOWN, DOWN.replace("mlp.down", "self_attn.o")):
            weight = weights.pop(f"{layer}.weight")
            grid = (weight.shape[1] // 32, len(weight))
            weights[f"{layer}.qweight"] = words(torch.full(weight.shape, number)).T
            weights[f"{layer}.qzeros"] = words(torch.full(grid, point))
            weights[f"{layer}.scales"] = torch.rand(grid).half() / 100
    section = {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": form}
    edit_config(quantization_config=section)
    assert problems(ckptdiff.verify("ckpt")) == ["packing-wrong"] * wrong


@pytest.mark.parametrize(("scale", "is_sound"), [(0.02, True), (0.0, False), (-1e-37, False)])
def test_scales_for_activations_must_have_been_calibrated(scale, is_sound):
    copied("fp8-tensor")
    with editing_weights() as weights:
        weights[f"{DOWN}.input_scale"] = torch.tensor([scale])
    assert problems(ckptdiff.verify("ckpt")) == ([] if is_sound else ["quantization-mismatch"])
