"""compare, --against and --source see the same differences, and only expect different ones."""

import shutil
import tempfile
from pathlib import Path

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptdiff
from fixtures import quantizers
from fixtures.small_files import byte_tokenizer
from fixtures.writers import tiny, tokenizer
from tests.convert.test_gguf import GGUF, rewritten
from tests.support import edit_config, edit_json, editing_weights, finding, only_v5, problems, saved

# Each file, its field and another value.
SETTINGS = [
    ("config.json", "hidden_act", "relu"),
    ("config.json", "rms_norm_eps", 0.01),
    ("config.json", "max_position_embeddings", 4096),
    ("generation_config.json", "repetition_penalty", 1.3),
    ("tokenizer_config.json", "chat_template", "{{ messages[0].content }}"),
    ("tokenizer_config.json", "padding_side", "left"),
]
HARMLESS = [("config.json", "attention_dropout", 0.3), ("config.json", "initializer_range", 0.5)]
OF_THE_FORWARD_PASS = {"hidden_act", "rms_norm_eps"}
ACCIDENTS = {
    "transposed": lambda matrix: matrix.T,
    "scaled": lambda matrix: 3 * matrix,
    "permuted": lambda matrix: matrix.flip(0),
}
MATRICES = [f"model.layers.{n}.self_attn.{each}_proj.weight" for n in (0, 1) for each in "qo"]


def evidence(result, rule, key):
    return {each for found in result.findings if found.rule == rule for each in found.evidence[key]}


def patterns(result, rule):
    found = (each for each in result.findings if each.rule == rule)
    return {name: each.evidence["pattern"] for each in found for name in each.tensors}


@settings(max_examples=25)
@given(
    st.sets(st.sampled_from(SETTINGS + HARMLESS), max_size=3),
    st.dictionaries(st.sampled_from(MATRICES), st.sampled_from(sorted(ACCIDENTS)), max_size=2),
)
def test_the_three_commands_see_the_same_differences(edits, accidents):
    with tempfile.TemporaryDirectory() as scratch:
        source, copy = Path(scratch, "source"), Path(scratch, "copy")
        saved(tiny(), source)
        tokenizer().save_pretrained(source)
        shutil.copytree(source, copy)
        for file, field, value in edits:
            edit_json(copy / file, **{field: value})
        with editing_weights(copy) as weights:
            for name, kind in accidents.items():
                weights[name] = ACCIDENTS[kind](weights[name])
        compared = ckptdiff.compare(copy, source)
        as_a_copy = ckptdiff.verify(copy, source=source)
        as_a_fine_tune = ckptdiff.verify(copy, source)
    fields = {edit[1] for edit in edits if edit not in HARMLESS}
    assert {each.field for each in compared.settings} == fields
    assert evidence(as_a_copy, "source-settings-differ", "fields") == fields
    assert evidence(as_a_fine_tune, "config-differs", "edits") == fields & OF_THE_FORWARD_PASS
    assert {row.name: row.pattern.kind for row in compared.tensors if row.pattern} == accidents
    assert patterns(as_a_copy, "source-differs") == accidents
    assert patterns(as_a_fine_tune, "not-by-training") == accidents
    assert (as_a_copy.source.faithful is True) == (not accidents and fields <= {"padding_side"})


@only_v5
@pytest.mark.parametrize(
    ("class_name", "own", "edit"),
    [
        ("BertForSequenceClassification", {}, {"pad_token_id": 2}),
        ("BertForSequenceClassification", {"problem_type": "multi_label_classification"}, None),
        (
            "BertForTokenClassification",
            {"id2label": {0: "a", 1: "b"}},
            {"id2label": {0: "b", 1: "a"}},
        ),
    ],
)
def test_a_setting_counts_unless_it_is_known_to_be_harmless(class_name, own, edit):
    saved(tiny(class_name, **own), "source")
    shutil.copytree("source", "ckpt")
    edit_config(**edit or {"drop": own})
    found = finding(ckptdiff.verify("ckpt", source="source"), "source-settings-differ")
    assert (found.severity, found.evidence["fields"]) == ("error", [*(edit or own)])


@only_v5
def test_a_field_that_one_side_lacks_is_compared_by_its_default():
    yarn = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}
    saved(tiny(rope_parameters=yarn | {"attention_factor": 1.0}), "source")
    saved(tiny(rope_parameters=yarn))
    found = finding(ckptdiff.verify("ckpt", source="source"), "source-settings-differ")
    assert found.evidence["fields"] == ["rope_parameters.attention_factor"]
    saved(tiny(), "source")
    saved(tiny())
    edit_config(drop=["hidden_act", "mlp_bias"])
    assert ckptdiff.verify("ckpt", source="source").source.faithful


def test_a_key_that_a_gguf_lacks_is_compared_by_llama_cpps_default():
    result = ckptdiff.verify(rewritten(freq_base=None), source=GGUF / "llama/source")
    assert "rope.freq_base is 10000.0" in finding(result, "source-settings-differ").message


@pytest.mark.parametrize(
    ("key", "value", "field"),
    [
        ("add_bos_token", True, None),
        ("add_bos_token", False, "add_bos_token"),
        ("merges", ["a b"], "merges"),
    ],
)
def test_a_gguf_must_tokenize_as_its_source_does(key, value, field):
    words = byte_tokenizer()
    saved(model := tiny(vocab_size=len(words), bos_token_id=1, eos_token_id=2), "source")
    words.save_pretrained("source")
    edit_json("source/tokenizer_config.json", add_bos_token=True)
    content = Path("source/tokenizer.json")
    content.write_text(content.read_text().replace('"merges": []', '"merges": ["a b", "b c"]'))
    extra = {f"tokenizer.ggml.{key}": value}
    quantizers.write_gguf("F32", model, words, "model.gguf", extra)
    result = ckptdiff.verify("model.gguf", source="source")
    assert evidence(result, "source-settings-differ", "fields") == {field} - {None}


def test_two_steps_in_one_format_are_not_each_others_rounding():
    model = tiny(hidden_size=64, head_dim=16, intermediate_size=64)
    quantizers.write_gguf("Q5_0", model, tokenizer(), "early.gguf")
    with torch.no_grad():
        model.lm_head.weight += 0.0005 * torch.randn_like(model.lm_head.weight)
    quantizers.write_gguf("Q5_0", model, tokenizer(), "late.gguf")
    rows = ckptdiff.compare("early.gguf", "late.gguf").tensors
    assert [(r.name, r.dtype_a, r.pattern) for r in rows if r.status == "changed"] == [
        ("output.weight", gguf.GGMLQuantizationType.Q5_0.name, None)
    ]
    result = ckptdiff.verify("early.gguf", source="late.gguf")
    assert problems(result) == ["source-undecided"] and result.source.faithful is None
