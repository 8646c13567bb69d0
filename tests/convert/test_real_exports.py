"""What llama.cpp's converter, torchao, auto-round, llmcompressor and MLX really wrote."""

import json
import shutil
from pathlib import Path

import pytest

import ckptdiff
from tests.support import FIXTURES, finding, only_v5, problems

pytestmark = only_v5


def verified(name, export=None):
    folder = FIXTURES / "exports" / name
    export = export or ("model.gguf" if name.startswith("gguf") else "export")
    return ckptdiff.verify(folder / export, source=folder / "source")


@pytest.mark.parametrize(
    "name",
    [
        "gguf_fuse_qkv",
        "gguf_qwen3_reranker",
        "gguf_xlm_roberta",
        "gguf_granite_shared",
        "torchao_intx",
        "auto_round_zero_points",
        "llmcompressor_gemma_norms",
    ],
)
def test_a_right_export_is_faithful(name):
    result = verified(name)
    assert problems(result) == [] and result.source.faithful is True, result
    assert not any("quantized layers" in each.check for each in result.skipped)


@pytest.mark.parametrize("name", ["gguf_unread_type", "gguf_nvfp4_source"])
def test_tensors_that_cannot_be_decoded_are_not_checked(name):
    result = verified(name)
    assert result.ok and result.source.faithful is None
    assert "source-differs" not in problems(result)
    assert any("mlp.down_proj.weight" in each.check for each in result.skipped)


@pytest.mark.parametrize("name", ["gguf_deepseek_settings", "gguf_gemma4_settings"])
def test_keys_with_a_meaning_of_their_own_are_no_other_settings(name):
    result = verified(name)
    assert result.ok and "source-settings-differ" not in problems(result)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("gguf_mistral_window", "sliding_window"),
        ("gguf_qwen3moe_topk", "norm_topk_prob"),
        ("gguf_gemma3_layer_types", "layer_types"),
    ],
)
def test_a_setting_that_a_gguf_cannot_carry_is_a_warning(name, field):
    result = verified(name)
    found = finding(result, "source-settings-differ")
    assert (found.severity, found.evidence["fields"]) == ("warning", [field])
    assert result.source.faithful is None


def test_a_bert_classifier_without_its_pooler_gives_other_scores():
    result = verified("gguf_bert_classifier")
    found = finding(result, "source-differs")
    assert found.severity == "warning" and "pooler" in found.message
    assert result.ok and result.source.faithful is None
    source = FIXTURES / "exports/gguf_bert_classifier/source"
    assert not any("pooler" in row.name for row in ckptdiff.compare(source, source.parent).tensors)


def test_rounded_norms_do_not_excuse_a_foreign_matrix():
    result = verified("llmcompressor_gemma_norms", "export_with_foreign_matrix")
    assert finding(result, "source-differs").tensors == ("model.layers.0.mlp.up_proj.weight",)


def test_an_ignore_list_must_have_the_loaders_own_names():
    result = ckptdiff.verify(FIXTURES / "exports/llmcompressor_ignore_spelling/export")
    assert "vision_tower" in finding(result, "quantization-mismatch").message and not result.ok


@pytest.mark.parametrize("name", ["mlx_experts", "mlx_experts_unquantized"])
def test_mlx_with_stacked_experts_is_faithful(name):
    result = verified(name)
    assert result.ok and result.source.faithful
    assert "for MLX" in finding(result, "quantization-mismatch").message


def test_a_gguf_without_the_dense_modules_of_its_source():
    source = Path(shutil.copytree(FIXTURES / "gguf/llama/source", "source"))
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Dense", "Dense")]
    listed = [{"path": p, "type": f"sentence_transformers.models.{kind}"} for p, kind in modules]
    (source / "modules.json").write_text(json.dumps(listed))
    (source / "2_Dense").mkdir()
    pytest.importorskip("sentence_transformers.models").Dense(64, 8).save(str(source / "2_Dense"))
    result = ckptdiff.verify(FIXTURES / "gguf/llama", source=source)
    assert "lacks 2_Dense" in finding(result, "source-differs").message


def test_torchao_in_a_pickle_is_decoded():
    pickle = FIXTURES / "exports/torchao_pickle/model.pt"
    result = ckptdiff.compare(FIXTURES / "quantized/source", pickle)
    assert set(result.counts) == {"changed", "identical"}
    assert {row.pattern.kind for row in result.tensors if row.status == "changed"} == {"rounding"}
