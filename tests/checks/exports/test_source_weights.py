"""Copies that people make without harm, and that a real load shows to be the same model."""

import pytest
import torch
import transformers

import ckptdiff
from fixtures.writers import tiny, tokenizer
from tests.support import finding, logits, only_v5, problems, saved, true_load

pytestmark = only_v5
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def beside_source():
    return ckptdiff.verify("ckpt", source="source")


@pytest.mark.parametrize("casts", [(BF16, FP16, FP32), (FP16, BF16, FP32), (FP16, BF16, FP16)])
def test_both_16_bit_dtypes_in_turn_are_still_rounding(casts):
    model = saved(folder="source")
    for dtype in casts:
        model.to(dtype)
    saved(model)
    assert beside_source().source.faithful


@pytest.mark.parametrize("name", ["BertForMaskedLM", "BartForConditionalGeneration"])
def test_an_output_bias_is_padded_with_the_vocabulary(name):
    model = saved(tiny(name), "source")
    before = logits(model)
    model.resize_token_embeddings(128)
    saved(model)
    assert torch.allclose(logits(true_load("ckpt"))[..., :100], before, atol=1e-6)
    assert problems(beside_source()) == []

    bias = model.final_logits_bias if "Bart" in name else model.cls.predictions.bias
    bias.data[..., :100] += torch.randn(100)
    saved(model)
    assert problems(beside_source()) == ["source-differs"]


def test_an_output_bias_that_is_cut_below_the_tokenizer_is_an_error():
    model = saved(tiny("BertForMaskedLM"), "source")
    tokenizer().save_pretrained("source")
    model.resize_token_embeddings(90)
    saved(model)
    assert "the last tokens are lost" in finding(beside_source(), "source-differs").message


@pytest.mark.parametrize("sides", [("source", "ckpt"), ("ckpt", "source")])
def test_a_position_table_that_the_loader_computes_need_not_be_stored(sides):
    with_table, without = sides
    model = saved(tiny("MarianMTModel"), without)
    model.config.save_pretrained(with_table)
    model.generation_config.save_pretrained(with_table)
    state = model.state_dict()
    torch.save(state, f"{with_table}/pytorch_model.bin")
    assert ckptdiff.compare("ckpt", "source").counts["rebuilt"] == 2
    assert beside_source().source.faithful

    state["model.encoder.embed_positions.weight"] += 0.1  # now it is trained, and so is lost
    torch.save(state, f"{with_table}/pytorch_model.bin")
    assert beside_source().source.faithful is False


def test_a_pooler_that_loading_adds_is_a_warning_and_one_that_is_lost_an_error():
    saved(tiny("BertForMaskedLM"), "source")
    saved(transformers.AutoModel.from_pretrained("source"))
    assert beside_source().ok and beside_source().source.faithful is None

    saved(tiny("BertModel"), "source")
    saved(transformers.AutoModel.from_pretrained("source", add_pooling_layer=False))
    assert not beside_source().ok


def test_a_masking_embedding_that_the_config_no_longer_builds_is_a_warning():
    config = transformers.Wav2Vec2Config(
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        conv_dim=[8],
        conv_stride=[4],
        conv_kernel=[8],
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    saved(transformers.Wav2Vec2ForCTC(config), "source")
    saved(transformers.Wav2Vec2ForCTC.from_pretrained("source", mask_time_prob=0.0))
    found = finding(beside_source(), "source-differs")
    assert found.severity == "warning" and found.tensors == ("wav2vec2.masked_spec_embed",)


def test_a_pipeline_as_the_source_lends_the_part_that_is_asked_for():
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        block_out_channels=[8],
        norm_num_groups=4,
        layers_per_block=1,
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
    )
    for folder in ("source", "ckpt"):
        diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    with pytest.raises(ckptdiff.CkptdiffError, match="--part among unet"):
        beside_source()
    assert ckptdiff.verify("ckpt", source="source", part="unet").source.faithful

    unet.conv_out.weight.data += 0.1
    unet.save_pretrained("ckpt/unet")
    assert ckptdiff.verify("ckpt", source="source", part="unet").source.faithful is False
