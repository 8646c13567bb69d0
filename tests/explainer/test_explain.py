import argparse
import logging
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ckptdiff
from fixtures.writers import tiny
from tests.failures import ddp_error, error_of, opacus_error
from tests.support import (
    cli,
    edit_config,
    finding,
    needs_safe_torch_load,
    problems,
    rename_weights,
    saved,
)

pytestmark = pytest.mark.core


def ids(length, value=5):
    return torch.full((2, length), value)


def load_log(model_class, folder):
    """All that a failing from_pretrained prints."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    try:
        error = error_of(model_class.from_pretrained, folder)
    finally:
        logging.getLogger("transformers").removeHandler(handler)
    return "\n".join([*lines, error or ""])


@pytest.mark.parametrize(
    ("name", "trained", "configured"),
    [
        ("LlamaForCausalLM", {"vocab_size": 104}, {"vocab_size": 100}),
        ("GPT2LMHeadModel", {"vocab_size": 104}, {"vocab_size": 100}),
        ("LlamaForCausalLM", {"intermediate_size": 40}, {"intermediate_size": 48}),
        ("BertModel", {"num_hidden_layers": 1}, {"num_hidden_layers": 3}),
        ("RobertaModel", {"max_position_embeddings": 34}, {"max_position_embeddings": 66}),
    ],
)
def test_a_failed_load_gets_the_cause_that_verify_gives(name, trained, configured):
    model = saved(tiny(name, **trained))
    edit_config(**configured)
    saved(tiny(name, **configured), "base")
    (cause,) = (f for f in ckptdiff.verify("ckpt").findings if f.severity != "note")
    strict = error_of(tiny(name, **configured).load_state_dict, model.state_dict())
    for text in (strict, load_log(type(model), "ckpt")):
        (found,) = (f for f in ckptdiff.explain(text, "base").findings if f.severity != "note")
        summary = found.fix.summary
        if "size mismatch for weight:" in text and "assumed" in found.evidence:  # names no tensor
            summary = summary.partition("does not say, ")[2].partition("; if not")[0]
        assert (found.rule, summary) == (cause.rule, cause.fix.summary), text


def test_layers_beyond_the_count_are_named():
    model = tiny(num_hidden_layers=14)
    saved(tiny(), "base")
    error = error_of(tiny().load_state_dict, model.state_dict())
    found = finding(ckptdiff.explain(error, "base"), "config-mismatch")
    assert found.evidence["edits"] == {"num_hidden_layers": 14}


def test_a_paste_that_is_cut_short_or_held_against_the_other_side():
    stored = saved(tiny(intermediate_size=40), "trained").state_dict()
    error = error_of(saved(tiny(), "base").load_state_dict, stored)
    cut = "\n".join(error.splitlines()[:-4])
    for text, against in ((cut, "base"), (error, "trained")):
        (found,) = ckptdiff.explain(text, against).findings
        assert "set intermediate_size to 40 in the config" in found.fix.summary
        assert found.fix.summary.startswith("if ") == (text is cut)


def test_wrappers_on_either_side():
    model = saved(folder="base")
    wrapped = torch.nn.DataParallel(model)
    for loading, stored, side in ((model, wrapped, "lossless"), (wrapped, model, "advice")):
        (found,) = ckptdiff.explain(
            error_of(loading.load_state_dict, stored.state_dict()), "base"
        ).findings
        assert (found.rule, found.fix.kind) == ("wrapper-prefix", side)
    saved()
    rename_weights(lambda name: f"_orig_mod.{name}")
    assert problems(ckptdiff.explain(load_log(type(model), "ckpt"), "base")) == ["wrapper-prefix"]


@pytest.mark.parametrize(
    "paste",
    [
        lambda text: textwrap.indent(text, "[rank3]: ").replace("\n", "\r\n").encode(),
        lambda text: textwrap.indent(text, "> ").replace('"', "\u201c").encode("utf-8-sig"),
        lambda text: text.replace('"', "\u201d").encode("cp1252"),
        lambda text: text.replace("size mismatch", "\x1b[1;31msize\x1b[0m mismatch").encode(
            "utf-16"
        ),
        lambda text: textwrap.fill(
            text, 60, break_long_words=False, break_on_hyphens=False
        ).encode(),
        lambda text: (
            " 12%|###  | 12/100 [00:03<00:20]\r" * 50 + repr(text) + "\nwandb: done"
        ).encode(),
    ],
)
def test_noise_changes_nothing(paste):
    stored = tiny(vocab_size=104, num_hidden_layers=3).state_dict()
    error = error_of(saved().load_state_dict, stored)
    Path("error.txt").write_bytes(paste(error))
    clean = ckptdiff.explain(error, "ckpt")
    assert len(clean.findings) == 2
    assert ckptdiff.explain("error.txt", "ckpt").findings == clean.findings


@pytest.mark.parametrize(
    ("name", "longest", "learned"),
    [
        ("BertForMaskedLM", 64, True),
        ("RobertaForMaskedLM", 62, True),
        ("GPT2LMHeadModel", 32, True),
        ("BartForConditionalGeneration", 64, True),
        ("MarianMTModel", 64, False),
    ],
)
def test_a_sequence_beyond_the_position_table(name, longest, learned):
    model = saved(tiny(name))

    def run(length):
        return error_of(
            model, ids(length), **{"labels": ids(3)} if model.config.is_encoder_decoder else {}
        )

    found = finding(ckptdiff.explain(run(77), "ckpt"), "sequence-too-long")
    assert (found.evidence["longest"], found.evidence["learned"]) == (longest, learned)
    assert len(found.tensors) == 1 and run(longest + 1) and not run(longest)


def test_ids_and_labels_beyond_their_tables():
    model = saved(tiny("BertForSequenceClassification", num_labels=3))
    found = finding(ckptdiff.explain(error_of(model, ids(4, 100)), "ckpt"), "index-beyond-table")
    assert found.tensors == ("bert.embeddings.word_embeddings.weight",)
    error = error_of(model, ids(4), labels=torch.tensor([0, 3]))
    assert (
        "num_labels is 3" in finding(ckptdiff.explain(error, "ckpt"), "index-beyond-table").message
    )
    bare = ckptdiff.explain("IndexError: index out of range in self", "ckpt")
    assert len(bare.findings[0].tensors) == 2 and "not show which" in bare.inferred[0]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_parameter_that_ddp_never_sees_used(frozen):
    model = saved(tiny("BertModel"))
    model.embeddings.requires_grad_(not frozen)  # it shifts DDP's numbers
    batches = [{"input_ids": ids(6)}] * 2
    (found,) = ckptdiff.explain(ddp_error(model, batches), "ckpt").findings
    assert (found.tensors, found.evidence["used"]) == (
        ("pooler.dense.bias", "pooler.dense.weight"),
        "never",
    )
    model.pooler.requires_grad_(False)
    assert not ddp_error(model, batches)


def test_layerdrop_under_ddp():
    model = saved(tiny("BartForConditionalGeneration", encoder_layerdrop=1.0))
    error = ddp_error(model, [{"input_ids": ids(6), "labels": ids(6)}] * 2)
    assert ckptdiff.explain(error, "ckpt").findings[0].fix.summary == "set encoder_layerdrop to 0"


def test_a_module_that_only_freezing_cures():
    pytest.importorskip("opacus")
    name, inputs = "T5ForConditionalGeneration", {"input_ids": ids(5), "labels": ids(5)}
    model = saved(tiny(name))
    error = opacus_error(tiny(name), 2, **inputs)
    for parameter in finding(ckptdiff.explain(error, "ckpt"), "gradients-not-per-sample").evidence[
        "freeze"
    ]:
        model.get_parameter(parameter).requires_grad_(False)
    assert not opacus_error(model, 2, **inputs)


def test_the_same_wording_from_a_collator():
    error = error_of(torch.utils.data.default_collate, [torch.ones(13), torch.ones(1)])
    assert problems(ckptdiff.explain(error)) == ["batch-not-padded"]


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
@pytest.mark.parametrize("keep", [0, 100, -10])
def test_a_cut_file_gets_the_rule_that_verify_then_gives(name, keep):
    torch.save(saved().state_dict(), "ckpt/model.pt")
    path = Path("ckpt", name)
    path.write_bytes(path.read_bytes()[:keep])
    error = error_of(load_file if name.endswith("safetensors") else torch.load, path)
    assert (
        problems(ckptdiff.explain(error)) == problems(ckptdiff.verify(path)) == ["file-truncated"]
    )


@needs_safe_torch_load
def test_weights_only():
    torch.save({"model": saved().state_dict(), "args": argparse.Namespace()}, "own.pt")
    (found,) = ckptdiff.explain(error_of(torch.load, "own.pt")).findings
    assert found.evidence["refused"] == ["argparse.Namespace"]
    assert ckptdiff.repair("own.pt", "weights.safetensors").ok and load_file("weights.safetensors")


def test_exit_codes():
    saved()
    sizes = (
        "The size of tensor a (7) must match the size of tensor b (5) at non-singleton dimension 1"
    )
    for text, against, code in (
        ("KeyError: 'label'", ["--against", "ckpt"], 1),
        (sizes, ["--against", "ckpt"], 1),
        (sizes, [], 2),
        (" \n", [], 2),
    ):
        Path("error.txt").write_text(text)
        found, out, _ = cli("explain", "error.txt", *against)
        assert (found, out.startswith("NOT RECOGNISED")) == (code, code == 1)
    assert cli("explain", "no such.txt")[0] == 2
    command = [sys.executable, "-m", "ckptdiff", "explain", "-"]
    assert subprocess.run(command, input=b"HeaderTooLarge", capture_output=True).returncode == 0


def test_a_routine_warning_is_not_the_cause_of_another_error():
    saved(tiny("BertModel"))
    log = load_log(transformers.BertForSequenceClassification, "ckpt")
    assert ckptdiff.explain(log, "ckpt").ok
    assert not ckptdiff.explain(log + "\n" + error_of({}.pop, "label"), "ckpt").ok


def test_a_lookup_in_another_table():
    error = error_of(saved(tiny("BertModel")), ids(4), token_type_ids=ids(4, 2))
    (found,) = ckptdiff.explain(error, "ckpt").findings
    assert found.tensors == ("embeddings.token_type_embeddings.weight",)


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ('"run/model.pt"', "run/model.pt"),
        ('os.path.join(folder, "model.pt")', "CKPT"),
        ('folder / "model.pt"', "CKPT"),
        ('folder.joinpath("model.pt")', "CKPT"),
        ('"%s/model.pt" % folder', "CKPT"),
        ('map_location="cpu", f="run/model.pt"', "run/model.pt"),
        ('[None, "run/model.pt"][1]', "run/model.pt"),
        ('["run/model.pt", "run/good.pt"][0]', "CKPT"),
        ('f"{folder}/model.pt"', "CKPT"),
    ],
)
def test_a_piece_of_a_path_in_the_source_is_not_the_file(argument, named):
    Path("run").mkdir()
    Path("run/model.pt").touch()
    Path("load.py").write_text(
        f"import os, pathlib, torch\nfolder = pathlib.Path('run')\ntorch.load({argument})\n"
    )
    with pytest.raises(EOFError) as caught:
        runpy.run_path("load.py")
    [found] = ckptdiff.explain(caught.value).findings
    assert f"ckptdiff verify {named} " in found.fix.summary


def test_an_architecture_that_llama_cpp_does_not_know_is_named_once():
    text = "llama_model_load: error loading model: unknown model architecture: 'newer'\n"
    assert problems(ckptdiff.explain(text)) == ["reader-too-old"]
