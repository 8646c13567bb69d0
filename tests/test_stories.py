"""The five questions of docs/stories.md: as they were asked, and reproduced afresh."""

import json
from pathlib import Path

import pytest
import torch

import ckptdiff
from fixtures.writers import tiny
from tests.failures import ddp_error, error_of, opacus_error, train_short_of_memory
from tests.support import FIXTURES, assert_healthy, finding, problems, saved

STORIES = FIXTURES / "stories"


def ids(length, batch=2):
    return torch.full((batch, length), 5)


def data_findings(checkpoint, rows, against=None):
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ckptdiff.verify(checkpoint, against, data="data.jsonl", shapes_only=True)


def test_speecht5_table_that_regrew():
    model = FIXTURES / "speecht5/model"
    runs = {run: ckptdiff.verify(FIXTURES / "speecht5" / run, model) for run in ("run-a", "run-b")}
    lengths = [
        finding(r, "sinusoidal-table-grown").evidence["sequence_length"] for r in runs.values()
    ]
    assert lengths == [687, 603]
    rows = [{"labels": [5] * length} for length in (600, 602, 603, 687)]
    result = data_findings(FIXTURES / "speecht5/run-short", rows, model)
    assert problems(result) == ["resume-refused", "data-regrows-table"]
    assert finding(result, "data-regrows-table").evidence["rows"] == [2, 3]


def test_a_table_that_regrows_afresh():
    """FSMT still stores its table in the installed transformers, as SpeechT5 did."""
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 20}
    sizes |= {"src_vocab_size": 50, "tgt_vocab_size": 50, "langs": ["a", "b"]}
    sizes |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model = saved(tiny("FSMTForConditionalGeneration", **sizes), "base")
    rows = [{"input_ids": [5] * length} for length in (20, 21, 37)]
    assert finding(data_findings("base", rows), "data-regrows-table").evidence["rows"] == [1, 2]
    model(input_ids=ids(20), decoder_input_ids=ids(3))
    saved(model, "short")
    assert_healthy("short")
    model(input_ids=ids(37), decoder_input_ids=ids(3))
    saved(model)
    error = error_of(
        tiny("FSMTForConditionalGeneration", **sizes).load_state_dict, model.state_dict()
    )
    assert (
        finding(ckptdiff.explain(error, "base"), "sinusoidal-table-grown").evidence[
            "sequence_length"
        ]
        == 37
    )
    assert ckptdiff.repair("ckpt", "out").ok
    assert error_of(type(model).from_pretrained, "ckpt")
    assert not error_of(type(model).from_pretrained, "out")


@pytest.mark.hub
def test_whisper_labels():
    result = ckptdiff.explain(STORIES / "whisper-labels/error.txt", "openai/whisper-tiny")
    found = finding(result, "sequence-too-long")
    assert found.tensors == ("model.decoder.embed_positions.weight",)
    assert found.evidence == {
        "field": "max_target_positions",
        "longest": 448,
        "length": 517,
        "learned": True,
    }


def test_whisper_labels_afresh():
    model, audio = (
        saved(tiny("WhisperForConditionalGeneration", max_source_positions=10)),
        torch.zeros(2, 4, 20),
    )
    for argument in ("labels", "decoder_input_ids"):
        error = error_of(model, audio, **{argument: ids(31)})
        found = finding(ckptdiff.explain(error, "ckpt"), "sequence-too-long")
        assert found.evidence["field"] == "max_target_positions"
        assert not error_of(model, audio, **{argument: ids(found.evidence["longest"])})
    rows = [{"labels": [5] * length} for length in (24, 25)]
    assert finding(data_findings("ckpt", rows), "data-too-long").evidence["rows"] == [1]


def test_longt5_ddp():
    result = ckptdiff.explain(STORIES / "longt5-ddp/error.txt", STORIES / "longt5-ddp/model")
    (found,) = result.findings
    attention = "encoder.block.0.layer.0.TransientGlobalSelfAttention"
    assert found.tensors == (f"{attention}.global_relative_attention_bias.weight",)
    assert (found.evidence["shortest"], found.evidence["field"]) == (16, "global_block_size")


def test_longt5_ddp_afresh():
    model = saved(tiny("LongT5ForConditionalGeneration", global_block_size=11))
    lengths = [20, 11, 10, 20]

    def batches(lengths):
        return [{"input_ids": ids(length), "labels": ids(4)} for length in lengths]

    (found,) = ckptdiff.explain(ddp_error(model, batches(lengths)), "ckpt").findings
    assert found.evidence["shortest"] == 11 and "global_relative" in found.tensors[0]
    rows = [{"input_ids": [5] * length, "labels": [5] * 4} for length in lengths]
    short = finding(data_findings("ckpt", rows), "data-too-short").evidence["rows"]
    assert not ddp_error(model, batches(n for row, n in enumerate(lengths) if row not in short))


@pytest.mark.hub
def test_gpt2_opacus():
    result = ckptdiff.explain(STORIES / "gpt2-opacus/error.txt", "distilbert/distilgpt2")
    assert result.findings[0].evidence["cured_by"] == {"position_ids": ["transformer.wpe.weight"]}


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "BertForSequenceClassification"])
def test_opacus_afresh(name):
    saved(tiny(name))
    error = opacus_error(tiny(name), 7, input_ids=ids(9, 7))
    found = finding(ckptdiff.explain(error, "ckpt"), "gradients-not-per-sample")
    assert found.evidence["cured_by"] == {"position_ids": list(found.tensors)}
    positions = torch.arange(9).expand(7, 9)
    assert not opacus_error(tiny(name), 7, input_ids=ids(9, 7), position_ids=positions)


def test_batch_restart():
    result = ckptdiff.timeline(STORIES / "batch-restart")
    backwards = finding(result, "steps-backwards").evidence
    assert (backwards["after_steps"], backwards["batch_sizes"]) == ([12, 14], [16, 14, 12])
    assert (result.ok, result.last_good) == (True, "checkpoint-27")
    for name, taken in (("checkpoint-10", 36), ("checkpoint-27", 52)):
        found = finding(ckptdiff.verify(STORIES / "batch-restart" / name), "training-restarted")
        assert (found.evidence["optimizer_steps"], found.evidence["hidden_steps"]) == (taken, 26)


def test_batch_restart_afresh():
    settings = {"per_device_train_batch_size": 8, "report_to": ["tensorboard"]}
    train_short_of_memory(tiny("GPT2LMHeadModel"), lambda call, _: call == 4, **settings)
    result = ckptdiff.timeline("run")
    assert finding(result, "steps-backwards").evidence["after_steps"] == [3]
    restarted = finding(result, "training-restarted").evidence
    assert (restarted["hidden_steps"], restarted["batch_sizes"]) == (3, [8, 7])


def test_one_long_sample_takes_the_batch_size_to_zero():
    rows = [torch.full((length,), 5) for length in (*[8] * 7, 200)]
    saved(tiny(max_position_embeddings=256))

    def run(rows):
        model = tiny(max_position_embeddings=256)
        options = {"rows": rows, "steps": 8, "per_device_train_batch_size": 1, "save_steps": 8}
        train_short_of_memory(model, lambda _, ids: ids.shape[1] > 100, **options)

    assert problems(ckptdiff.explain(error_of(run, rows))) == ["batch-size-exhausted"]
    result = data_findings("ckpt", [{"input_ids": row.tolist()} for row in rows])
    outliers = finding(result, "data-length-outlier").evidence["rows"]
    run([row for number, row in enumerate(rows) if number not in outliers])
    assert_healthy("run")
