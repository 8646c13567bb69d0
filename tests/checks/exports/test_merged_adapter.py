"""Merges that hold more than their adapter, and merges that no config can describe."""

import pytest
import torch
import transformers

import ckptdiff
from fixtures.writers import tiny
from tests.support import (
    IDS,
    cli,
    config_of,
    edit_json,
    editing_weights,
    finding,
    logits,
    only_v5,
    problems,
    saved,
    true_load,
    weights_of,
)

peft = pytest.importorskip("peft")
pytestmark = only_v5


def adapted(model, **options):
    saved(model, "base")
    model = true_load("base")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **options))


def verified_after_merging(model):
    model.save_pretrained("adapter")
    saved(model.merge_and_unload())
    return ckptdiff.verify("ckpt", source="base", adapter="adapter")


def test_batch_norm_statistics_from_training_are_no_reason_to_merge_again():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    model = adapted(
        transformers.ResNetForImageClassification(config), target_modules=["convolution"]
    )
    model.train()(torch.randn(4, 3, 32, 32))
    result = verified_after_merging(model)
    assert result.ok and result.source.faithful is None
    assert "merging again would lose them" in finding(result, "source-undecided").message


def test_norms_that_were_trained_beside_the_adapter_may_be_meant():
    model = adapted(tiny(), target_modules=["q_proj"])
    model.base_model.model.model.norm.weight.data += 0.02 * torch.randn(32)
    result = verified_after_merging(model)
    assert "keep this model" in finding(result, "source-differs").fix.summary


def test_a_trained_head_of_an_encoder_decoder_is_compared_though_it_cannot_be_merged():
    model = adapted(
        tiny("T5ForConditionalGeneration"), target_modules=["q"], modules_to_save=["lm_head"]
    )
    head = model.base_model.model.lm_head.modules_to_save["default"].weight
    head.data += 0.05 * torch.randn_like(head)
    trained = logits(model)
    result = verified_after_merging(model)
    assert torch.allclose(logits(true_load("ckpt")), trained, atol=1e-4)
    assert problems(result) == [] and result.source.faithful
    with pytest.raises(ckptdiff.CkptdiffError, match="changes the tied"):
        ckptdiff.repair("adapter", "out", merge_adapter=True)


def test_a_merge_that_spoils_the_tied_embedding_gets_no_command_that_would_fail():
    model = adapted(tiny("BartForConditionalGeneration"), target_modules=["q_proj", "lm_head"])
    trained = logits(model)
    result = verified_after_merging(model)
    assert not torch.allclose(logits(true_load("ckpt")), trained, atol=1e-3)
    assert "unmerged" in finding(result, "adapter-not-merged").fix.summary
    assert "--merge-adapter" not in str(result) + str(ckptdiff.trace("."))


def test_a_relative_base_that_lies_above_the_adapter_is_pointed_to(monkeypatch, tmp_path):
    adapted(tiny(), target_modules=["q_proj"]).save_pretrained("adapter")
    edit_json("adapter/adapter_config.json", base_model_name_or_path="./base")
    monkeypatch.chdir("adapter")
    found = finding(ckptdiff.verify("."), "shapes-unchecked")
    assert f"if that is {tmp_path / 'base'}, give it with --against" in found.message


def trained_classifier(**settings):
    model = adapted(tiny("RobertaForSequenceClassification", num_labels=1), task_type="SEQ_CLS")
    model(input_ids=IDS, labels=torch.ones(1))
    model.config.update(settings)
    return model


def test_the_problem_type_that_training_set_is_no_fault_and_repair_asks_for_it():
    result = verified_after_merging(trained_classifier())
    assert config_of("ckpt")["problem_type"] == "regression"
    assert problems(result) == [] and ckptdiff.trace(".").first_broken is None
    notices = ckptdiff.repair("adapter", "out", merge_adapter=True).notices
    assert any("problem_type" in notice for notice in notices)


def test_a_suggested_merge_keeps_the_settings_from_training():
    model = trained_classifier(id2label={0: "score"})
    trained = logits(model)
    model.save_pretrained("adapter")
    saved(model.merge_and_unload())
    assert ckptdiff.trace(".").next == []  # a new merge would be no better

    with editing_weights() as weights:
        for name, start in weights_of("base").items():
            weights[name] = (weights[name] + start) / 2 if "encoder" in name else weights[name]
    command = ckptdiff.trace(".").next
    assert "--merge-adapter" in command and cli(*command)[0] == 0
    merged = true_load(command[-1])
    assert (merged.config.problem_type, merged.config.id2label) == ("regression", {0: "score"})
    assert torch.allclose(logits(merged), trained, atol=1e-5)


def test_a_pad_id_that_shifts_the_positions_of_a_merge_is_an_error():
    model = trained_classifier(pad_token_id=2)
    trained = logits(model)
    result = verified_after_merging(model)
    assert not torch.allclose(logits(true_load("ckpt")), trained, atol=1e-5)
    assert not result.ok and "--set pad_token_id=1" in str(result)


def test_trace_warns_of_such_a_pad_id_after_a_full_fine_tune():
    saved(tiny("RobertaForMaskedLM"), "base")
    model = true_load("base")
    model.config.pad_token_id = 2
    for parameter in model.parameters():
        parameter.data += 1e-3 * torch.randn_like(parameter)
    saved(model)
    assert finding(ckptdiff.trace("."), "config-differs").path == "ckpt"


def test_a_head_with_one_label_is_not_tied_to_the_one_token_type():
    saved(tiny("RobertaModel", type_vocab_size=1), "base")
    model = transformers.RobertaForSequenceClassification.from_pretrained("base", num_labels=1)
    lora = peft.LoraConfig(r=2, init_lora_weights=False)
    result = verified_after_merging(peft.get_peft_model(model, lora))
    assert result.ok and "classifier.out_proj.weight" in str(result.findings)


def test_a_merge_into_a_base_of_eight_bits_is_not_blamed_on_the_strength():
    model = adapted(tiny(), target_modules=["q_proj"])
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data *= 0.02
        elif "base_layer" in name:
            step = weight.abs().max() / 127
            weight.data = (weight / step).round() * step
    result = verified_after_merging(model)
    assert not result.ok and "at full strength" in finding(result, "adapter-other-base").message
