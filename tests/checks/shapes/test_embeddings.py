import json
from pathlib import Path

import pytest
import torch

import ckptdiff
from fixtures.writers import tiny, tokenizer, train
from tests.support import (
    assert_healthy,
    assert_mends,
    assert_not_mended,
    config_of,
    edit_config,
    edit_json,
    editing_weights,
    finding,
    logits,
    needs_safe_torch_load,
    problems,
    saved,
    true_load,
    weights_of,
)

pytestmark = pytest.mark.core


def resized(name="LlamaForCausalLM", rows=104, **settings):
    model = saved(tiny(name, **settings), "base")
    model.resize_token_embeddings(rows, mean_resizing=False)
    return model


@pytest.mark.parametrize(
    ("added", "words"), [((), "uses none"), (["<a>", "<b>"], "uses 2 of the 4")]
)
def test_by_default_the_config_is_corrected(added, words):
    model = saved(resized())
    tokenizer(added=added).save_pretrained("ckpt")
    assert_healthy()  # padding is no fault
    edit_config(vocab_size=100)
    assert words in assert_mends(model, ["embedding-mismatch"]).applied[0].message


def test_a_pad_id_beyond_a_stale_vocabulary_is_the_same_fault():
    model = saved(resized())
    edit_config(vocab_size=100, pad_token_id=100)
    assert_mends(model, ["embedding-mismatch"])


def test_an_output_that_does_not_fit_model_names_the_flag():
    saved(resized())
    assert not ckptdiff.verify("ckpt", "base").ok
    for dry_run in (True, False):
        result = ckptdiff.repair("ckpt", "out", "base", dry_run=dry_run)
        assert result.ok and finding(result, "embedding-mismatch").fix.flags == (
            "--truncate-embeddings",
        )
    assert ckptdiff.compare("ckpt", "out").ok


@pytest.mark.parametrize(
    "name", ["LlamaForCausalLM", "BartForConditionalGeneration", "BertForMaskedLM"]
)
def test_truncation_cuts_every_vocabulary_axis(name):
    model = saved(resized(name))
    assert ckptdiff.repair("ckpt", "out", "base", truncate_embeddings=True).ok
    assert_healthy("out", against="base/config.json")
    torch.testing.assert_close(logits(true_load("out")), logits(model)[..., :100])
    assert not any(row.changed_values for row in ckptdiff.compare("ckpt", "out").tensors)


def test_truncation_lists_the_tokens_that_lose_their_rows():
    saved(resized())
    edit_config(pad_token_id=100)
    tokenizer(added=["<pad>", "<tool>"]).save_pretrained("ckpt")
    result = ckptdiff.repair("ckpt", "out", "base", truncate_embeddings=True)
    assert result.applied[0].evidence["tokens_without_rows"] == {100: "<pad>", 101: "<tool>"}
    assert result.output and problems(result) == ["token-without-row"]
    true_load("out")


def test_growing_to_the_tokenizer_appends_the_mean():
    model = saved()
    tokenizer(added=["<pad>", "<tool>"]).save_pretrained("ckpt")
    assert "'<pad>'" in assert_not_mended("token-without-row").message
    result = ckptdiff.repair("ckpt", "out", grow_embeddings=True)
    assert result.ok and "untrained" in result.applied[0].fix.summary
    torch.testing.assert_close(logits(true_load("out"))[..., :100], logits(model))
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        torch.testing.assert_close(weights_of("out")[name][101], weights_of()[name].mean(0))


def test_an_embedding_and_a_head_that_disagree_need_a_flag():
    saved()
    with editing_weights() as weights:
        weights["model.embed_tokens.weight"] = torch.randn(103, 32)
    assert_not_mended("embedding-mismatch")
    assert ckptdiff.repair("ckpt", "out", grow_embeddings=True).ok
    assert true_load("out").lm_head.out_features == 103


@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor"])
@pytest.mark.parametrize(("flag", "rows"), [("truncate", 100), ("grow", 120)])
@needs_safe_torch_load
def test_optimizer_moments_follow_and_the_run_resumes(optim, flag, rows):
    # The MLP's matrices have the embedding's shape, and must keep it.
    train(resized(intermediate_size=104), "run", steps=2, optim=optim)
    edit_config("base", vocab_size=rows)
    assert ckptdiff.repair("run", "out", "base", **{f"{flag}_embeddings": True}).ok
    before, after = (torch.load(f"{f}/optimizer.pt") for f in ("run/checkpoint-2", "out"))
    assert after["param_groups"] == before["param_groups"]
    slot = "exp_avg" if optim == "adamw_torch" else "exp_avg_sq_row"
    changed = [key for key, s in after["state"].items() if slot in s and len(s[slot]) == rows]
    assert sorted(changed) == [0, 15]
    for key, slots in before["state"].items():
        if slot in slots:
            assert torch.equal(after["state"][key][slot][:100], slots[slot][:100])
    trainer = train(true_load("out"), "resumed", steps=4, resume="out", optim=optim)
    for parameter, slots in trainer.optimizer.state.items():
        assert slots["step"] == 4 and len(slots.get(slot, parameter)) == len(parameter)


def test_a_mask_token_without_a_row_is_only_a_warning():
    saved(tiny("BartForConditionalGeneration"))
    tokenizer(mask_token="<mask>").save_pretrained("ckpt")
    assert finding(ckptdiff.verify("ckpt"), "token-without-row").severity == "warning"


def test_special_id_out_of_range():
    saved()
    edit_json("ckpt/generation_config.json", eos_token_id=[2, 500])
    assert finding(ckptdiff.verify("ckpt"), "special-id-out-of-range").severity == "warning"
    edit_config(pad_token_id=100)
    assert_not_mended("special-id-out-of-range")


def test_the_end_token_is_added_to_those_that_stop_generation():
    model = saved()
    tokenizer().save_pretrained("ckpt")
    assert_healthy()
    tokenizer(eos_token="w50").save_pretrained("ckpt")
    assert_mends(model, ["eos-not-stopped"])
    assert true_load("out").generation_config.eos_token_id == [2, 50]
    assert config_of("out") == config_of("ckpt")


def test_processor_files_are_copied_only_from_a_matching_model():
    for seed, folder in enumerate(("ckpt", "base")):
        saved(tiny("WhisperModel", seed, d_model=12, encoder_ffn_dim=8, decoder_ffn_dim=8), folder)
    assert_healthy(against="base")
    Path("base/preprocessor_config.json").write_text(json.dumps({"feature_size": 80}))
    assert problems(ckptdiff.verify("ckpt", "base")) == ["processor-missing"]
    assert ckptdiff.repair("ckpt", "out", "base").ok
    assert_healthy("out", against="base")
    edit_config("base", num_mel_bins=128)
    assert ckptdiff.repair("ckpt", "other", "base").ok
    assert not Path("other/preprocessor_config.json").exists()
