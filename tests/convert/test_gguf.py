"""Files from llama.cpp's converter and quantizer, as they are and edited with the gguf package."""

import json
import shutil
import struct
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import ckptdiff
from ckptdiff.loaders import open_checkpoint
from tests.support import (
    FIXTURES,
    cli,
    edit_config,
    edit_json,
    editing_weights,
    finding,
    problems,
    true_load,
)

GGUF = FIXTURES / "gguf"
NAMES = sorted(folder.name for folder in GGUF.iterdir())
SOURCE = GGUF / "llama/source"


def rewritten(name="llama", tensors=lambda found: None, architecture=None, path=None, **settings):
    """A copy as model.gguf, with these tensors and settings changed; None drops a setting."""
    reader = gguf.GGUFReader(path or GGUF / name / "model.gguf")
    old = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter("model.gguf", architecture or old)
    for key, field in reader.fields.items():
        value = settings.get(key.rpartition(".")[2], field.contents())
        if value is not None and not key.startswith(("GGUF.", "general.architecture")):
            renamed = key.replace(f"{old}.", f"{architecture or old}.")
            writer.add_key_value(renamed, value, *field.types)
    if "add_eos_token" in settings:
        writer.add_add_eos_token(settings["add_eos_token"])
    found = {t.name: (np.array(t.data), t.tensor_type) for t in reader.tensors}
    tensors(found)
    for tensor, (data, kind) in found.items():
        writer.add_tensor(tensor, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return "model.gguf"


@pytest.mark.parametrize("name", NAMES)
def test_the_converters_files_are_faithful_and_decode_as_the_package_does(name):
    result = ckptdiff.verify(GGUF / name, source=GGUF / name / "source", strict=True)
    assert result.ok and result.source.faithful, result
    ours = open_checkpoint(GGUF / name).part().tensors
    theirs = [t for path in (GGUF / name).glob("*.gguf") for t in gguf.GGUFReader(path).tensors]
    assert len(theirs) == len(ours)
    for tensor in theirs:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(ours[tensor.name].array(), values)
        assert np.array_equal(ours[tensor.name].values(7, 45), values.ravel()[7:45])


def test_the_report_names_the_format_that_explains_the_error():
    code, text, _ = cli("verify", GGUF / "split", "--source", GGUF / "split/source")
    assert code == 0 and "with the error that Q4_K, Q6_K and Q8_0 explain" in " ".join(text.split())


def test_inspect_gives_the_stored_types_and_sizes():
    result = ckptdiff.inspect(GGUF / "llama/model.gguf")
    stored = gguf.GGUFReader(GGUF / "llama/model.gguf").tensors
    assert (result.layout, result.model_type) == ("gguf", "llama")
    assert result.bytes == sum(tensor.n_bytes for tensor in stored)
    assert set(result.parameters_by_dtype) == {"Q8_0", "float32"}


def test_compare_pairs_across_the_conversion_and_runs_it():
    result = ckptdiff.compare(GGUF / "mixtral/model.gguf", GGUF / "mixtral/source", run=True)
    assert set(result.counts) == {"changed", "cast"} and result.behaviour.same
    assert {row.pattern.kind for row in result.tensors if row.status == "changed"} == {"rounding"}
    names = {row.name_b: row.name for row in result.tensors}
    assert names["model.layers.0.self_attn.q_proj.weight"] == "blk.0.attn_q.weight"


def test_rows_reordered_for_another_head_count():
    def reorder(tensors):
        data, kind = tensors["blk.1.attn_k.weight"]
        tensors["blk.1.attn_k.weight"] = (
            data[np.arange(32).reshape(4, 2, 4).swapaxes(1, 2).ravel()],
            kind,
        )

    result = ckptdiff.verify(rewritten(tensors=reorder), source=SOURCE, run=True)
    found = finding(result, "source-differs")
    assert found.tensors == ("blk.1.attn_k.weight",) and "rows permuted" in found.message
    assert result.source.faithful is False and not result.behaviour.same
    assert result.behaviour.first_divergence.module == "model.layers.1.self_attn.k_proj"


def test_one_added_to_the_norms_twice():
    def add(tensors):
        tensors.update({n: (data + 1, kind) for n, (data, kind) in tensors.items() if "norm" in n})

    result = ckptdiff.verify(rewritten("gemma2", add), source=GGUF / "gemma2/source")
    assert finding(result, "source-differs").evidence["pattern"] == "offset"


@pytest.mark.parametrize(
    ("settings", "severity", "word"),
    [
        ({"freq_base": 1e4}, "error", "rope.freq_base"),
        ({"freq_base": None}, "error", "rope.freq_base"),
        ({"layer_norm_rms_epsilon": 1e-3}, "error", "rms_norm_eps"),
        ({"eos_token_id": 5}, "error", "never stop"),
        ({"tokens": [f"t{n}" for n in range(96)]}, "error", "'t0' in place of '<unk>'"),
        ({"add_eos_token": True}, "error", "every text ends with other tokens"),
        ({"add_bos_token": False}, "error", "every text starts with other tokens"),
        ({"context_length": 64}, "warning", "context_length"),
        ({"chat_template": None}, "warning", "no chat template"),
    ],
)
def test_metadata_is_held_against_the_source(settings, severity, word):
    result = ckptdiff.verify(rewritten(**settings), source=SOURCE)
    found = finding(result, "source-settings-differ")
    assert found.severity == severity and word in found.message


def test_rope_scaling_that_the_conversion_dropped():
    shutil.copytree(SOURCE, "source")
    edit_config("source", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5})
    result = ckptdiff.verify(GGUF / "llama/model.gguf", source="source")
    assert "linear" in finding(result, "source-settings-differ").message


def test_a_token_added_after_the_conversion():
    shutil.copytree(SOURCE, "source")
    edit_config("source", vocab_size=97)
    edit_json("source/tokenizer_config.json", added_tokens_decoder={"96": {"content": "<eot>"}})
    with editing_weights("source") as weights:
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            weights[name] = weights[name][[*range(96), 0]]
    result = ckptdiff.verify(GGUF / "llama/model.gguf", source="source")
    assert "the last tokens are lost" in finding(result, "source-differs").message


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"block_count": 3}, "block_count is 3"),
        (
            {
                "tensors": lambda t: t.update(
                    {"blk.0.attn_rot_embd.weight": t["output_norm.weight"]}
                )
            },
            "no place",
        ),
        ({"tokens": ["a", "b", "c"]}, "96 rows for 3 tokens"),
        ({"head_count_kv": 4}, "head_count_kv is 4"),
        ({"feed_forward_length": 7}, "feed_forward_length is 7"),
        ({"context_length": None}, "no llama.context_length"),
        ({"architecture": "glm4", "block_count": 3}, "Unless those layers are optional"),
        ({"tensors": lambda found: found.pop("blk.1.ffn_up.weight")}, "lacks blk.1.ffn_up.weight"),
    ],
)
def test_a_file_that_contradicts_itself(change, word):
    result = ckptdiff.verify(rewritten(**change), strict=True)
    assert not result.ok and word in finding(result, "gguf-inconsistent").message


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"model": "gpt2"}, "no merges"),
        ({"model": None}, "no tokenizer"),
        ({"chat_template": "{{ text }}<|im_end|>"}, "which is no token"),
        ({"tokens": list(map(str, range(96))), "eos_token_id": None}, "default ids"),
        ({"tokens": [f"<0x{n:X}>" for n in range(96)], "token_type": [6] * 96}, "'<0x0>'"),
        ({"token_type": [1] * 96, "chat_template": "{{ '</s>' }}"}, "'</s>', stored as ordinary"),
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_use(change, word):
    found = ckptdiff.verify(rewritten(**change)).findings
    assert any(word in each.message for each in found if each.rule == "gguf-tokenizer")


def test_an_unknown_conversion_is_undecided_and_not_broken():
    result = ckptdiff.verify(rewritten(architecture="baichuan"), source=SOURCE)
    assert result.ok and problems(result) == ["source-undecided"] and result.source.faithful is None
    assert "--run" not in finding(result, "source-undecided").fix.summary


def test_a_split_that_lacks_a_file():
    first, second = sorted((GGUF / "split").glob("*.gguf"))
    shutil.copy(first, first.name)
    result = ckptdiff.verify(first.name, source=GGUF / "split/source")
    assert not result.ok and second.name in result.findings[0].message
    assert result.source.faithful is None


def test_a_file_cut_anywhere_is_damaged():
    whole = (GGUF / "llama/model.gguf").read_bytes()
    for size in (*range(4, 60, 7), *range(60, len(whole) - 64, 997)):
        Path("model.gguf").write_bytes(whole[:size])
        assert problems(ckptdiff.verify("model.gguf")) == ["file-truncated"], size


@pytest.mark.parametrize("counts", [(2**40, 0), (0, 2**40)])
def test_a_header_that_claims_too_much_is_refused(counts):
    Path("model.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, *counts) + bytes(64))
    assert problems(ckptdiff.verify("model.gguf")) == ["limit-exceeded"]


def test_nan_in_a_block_is_found():
    def spoil(tensors):
        tensors["blk.0.ffn_up.weight"][0][3, :2] = 0xFF  # the block's float16 scale

    for source in (None, SOURCE):
        result = ckptdiff.verify(rewritten(tensors=spoil), source=source)
        assert finding(result, "non-finite").tensors == ("blk.0.ffn_up.weight",)


def test_repair_names_the_step_to_run_again():
    with pytest.raises(ckptdiff.CkptdiffError, match="convert_hf_to_gguf"):
        ckptdiff.repair(GGUF / "llama/model.gguf", "out")


def test_metadata_is_held_against_another_gguf_a_model_and_in_reverse():
    sound, spoiled = GGUF / "llama/model.gguf", rewritten(freq_base=1e4)
    for result, severity in [
        (ckptdiff.verify(spoiled, source=sound), "error"),
        (ckptdiff.verify(SOURCE, source=spoiled), "error"),
        (ckptdiff.verify(spoiled, against=SOURCE), "warning"),
    ]:
        found = finding(result, "source-settings-differ")
        assert found.severity == severity and "rope.freq_base" in found.message
    assert ckptdiff.verify(rewritten(), source=sound, strict=True).source.faithful


def test_a_trained_head_that_the_converter_drops():
    shutil.copytree(GGUF / "gemma2/source", "source")
    edit_config("source", tie_word_embeddings=False)
    with editing_weights("source") as weights:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].flip(1)
    result = ckptdiff.verify(GGUF / "gemma2/model.gguf", source="source", run=True)
    assert "no lm_head.weight" in finding(result, "source-differs").message
    assert not result.behaviour.same


def test_a_float32_source_that_was_saved_in_bfloat16_first():
    shutil.copytree(GGUF / "gemma3/source", "source")
    with editing_weights("source") as weights:
        weights.update({name: tensor.float() * 1.001 for name, tensor in weights.items()})
    assert ckptdiff.verify(GGUF / "gemma3/model.gguf", source="source").source.faithful


def test_another_model_as_the_source_is_one_finding():
    result = ckptdiff.verify(GGUF / "llama/model.gguf", source=FIXTURES / "gpt2-base")
    assert problems(result) == ["source-differs"] and "another kind" in result.findings[0].message


def test_a_gguf_that_is_no_model():
    with pytest.raises(ckptdiff.CkptdiffError, match="of the type adapter"):
        ckptdiff.verify(rewritten(type="adapter"), source=SOURCE)


def test_norms_plus_one_from_a_finer_copy_than_the_source():
    def finer(found):
        values, kind = found["output_norm.weight"]
        found["output_norm.weight"] = (1 + (values - 1) * np.float32(1.0004), kind)

    name = next(name for name in NAMES if name.startswith("gemma"))
    assert ckptdiff.verify(rewritten(name, finer), source=GGUF / name / "source").source.faithful


def test_the_start_token_that_llama_cpp_adds_where_the_file_is_silent():
    shutil.copytree(SOURCE, "source")
    edit_json("source/tokenizer.json", post_processor=None)
    silent = rewritten(add_bos_token=None)
    assert ckptdiff.verify(silent, source=SOURCE).source.faithful
    found = finding(ckptdiff.verify(silent, source="source"), "source-settings-differ")
    assert (found.severity, found.evidence["fields"]) == ("warning", ["add_bos_token"])


@pytest.mark.parametrize(("end", "is_lost"), [("<|done|>", True), ("<|im_end|>", False)])
def test_a_stop_token_that_only_the_generation_config_lists(end, is_lost):
    shutil.copytree(SOURCE, "source")
    edit_json("source/generation_config.json", eos_token_id=[2, 95])
    fast = json.loads(Path("source/tokenizer.json").read_text())
    ids = {end if n == 95 else token: n for token, n in fast["model"]["vocab"].items()}
    added = [*fast["added_tokens"], {**fast["added_tokens"][0], "id": 95, "content": end}]
    edit_json("source/tokenizer.json", model=fast["model"] | {"vocab": ids}, added_tokens=added)
    template = "{{ messages }}" + end
    Path("source/chat_template.jinja").write_text(template)
    export = rewritten(tokens=sorted(ids, key=ids.get), chat_template=template)
    listed = [(each.field, each.a, each.b) for each in ckptdiff.compare("source", export).settings]
    assert listed == [("eos_token_id", [2, 95], [2])] * is_lost
    assert (
        "never stop" in str(ckptdiff.verify(export, source="source")).replace("\n ", "")
    ) is is_lost


def test_rope_scaling_that_was_added_beside_rope_parameters_counts():
    shutil.copytree(SOURCE, "source")
    edit_config("source", rope_scaling={"rope_type": "linear", "factor": 2.0})
    result = ckptdiff.verify(GGUF / "llama/model.gguf", source="source")
    assert "linear" in finding(result, "source-settings-differ").message


def test_an_attention_scale_that_llama_cpp_builds_in():
    shutil.copytree(GGUF / "gemma2/source", "source")
    edit_config("source", query_pre_attn_scalar=256)
    result = ckptdiff.verify(GGUF / "gemma2/model.gguf", source="source")
    found = finding(result, "source-settings-differ")
    assert (found.severity, found.evidence["fields"]) == ("warning", ["query_pre_attn_scalar"])


def quantized(source, target, kind):
    subprocess.run(["llama-quantize", "--allow-requantize", source, target, kind], check=True)
    return target


def test_a_quantized_source_still_tells_a_light_fine_tune_from_its_base(llama_cpp_on_path):
    def tune(tensors):
        data, kind = tensors["blk.0.attn_v.weight"]
        values = gguf.dequantize(data, kind)
        values *= 1 + 0.02 * np.random.default_rng(0).standard_normal(values.shape, np.float32)
        tensors["blk.0.attn_v.weight"] = gguf.quantize(values, kind), kind

    export = quantized(GGUF / "llama/model.gguf", "export.gguf", "Q4_0")
    assert ckptdiff.verify(export, source=GGUF / "llama/model.gguf").source.faithful
    result = ckptdiff.verify(export, source=rewritten(tensors=tune))
    assert "blk.0.attn_v.weight" in finding(result, "source-undecided").message


def test_quantizations_that_share_a_tensors_format_are_siblings(llama_cpp_on_path):
    first = min((GGUF / "split").glob("*.gguf"))
    quantized(first, "f32.gguf", "F32")
    for kind in ("Q5_K_M", "Q3_K_S", "IQ3_S"):
        quantized("f32.gguf", f"{kind}.gguf", kind)
    assert {tuple(step.from_) for step in ckptdiff.trace(".").steps} == {("f32.gguf",)}
    assert ckptdiff.verify("IQ3_S.gguf", source="f32.gguf").source.faithful is None


def test_a_merge_into_the_quantized_base_is_a_warning():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(true_load(SOURCE).float(), lora)
    layers = [layer.self_attn.v_proj for layer in model.base_model.model.model.layers]
    for layer in layers:
        layer.lora_B["default"].weight.data *= 0.05
    model.save_pretrained("adapter")

    def merge(tensors):
        for n, layer in enumerate(layers):
            values = gguf.dequantize(*tensors[f"blk.{n}.attn_v.weight"])
            values += layer.get_delta_weight("default").detach().numpy()
            tensors[f"blk.{n}.attn_v.weight"] = values.astype(np.float16), None

    result = ckptdiff.verify(rewritten(tensors=merge), source=SOURCE, adapter="adapter")
    assert result.ok and "quantized copy" in finding(result, "adapter-other-base").message


@pytest.mark.parametrize(("dtype", "is_undecided"), [("float32", True), ("bfloat16", False)])
def test_a_float16_export_that_is_a_little_off(dtype, is_undecided):
    source, name = FIXTURES / "served/tuned", "model.layers.0.mlp.up_proj.weight"
    shutil.copytree(source, "source")
    with editing_weights("source") as weights:
        weights[name] = weights[name].to(getattr(torch, dtype))
        start = weights[name].clone()
        weights[name][0, 0] *= 1.005

    def replace(tensors):
        tensors["blk.0.ffn_up.weight"] = start.half().numpy(), None

    export = rewritten(tensors=replace, path=source.with_suffix(".gguf"))
    result = ckptdiff.verify(export, source="source")
    assert problems(result) == ["source-undecided" if is_undecided else "source-differs"]
