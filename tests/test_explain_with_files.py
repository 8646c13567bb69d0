"""An error's text, with the checkpoint at hand or with nothing else."""

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch import nn

import ckptdiff
from tests.failures import error_of
from tests.support import cli, edit_config, finding, problems, saved

VLLM = "    assert param_data.shape == loaded_weight.shape\nAssertionError"


def test_the_files_replace_what_the_wording_suggests():
    saved()
    assert problems(ckptdiff.explain(VLLM, checkpoint="ckpt")) == ["server-refused"]
    edit_config(intermediate_size=40)
    result = ckptdiff.explain(VLLM, checkpoint="ckpt")
    assert result.ok and problems(result) == ["config-mismatch"]


def test_a_fault_in_the_files_does_not_explain_an_unknown_error(tmp_path):
    saved()
    edit_config(intermediate_size=40)
    (tmp_path / "error.txt").write_text("ConnectionError: no route to host")
    code, text, _ = cli("explain", "error.txt", "--checkpoint", "ckpt")
    assert code == 1 and text.startswith("NOT RECOGNISED") and "config-mismatch" in text
    assert "--checkpoint CKPT" in " ".join(cli("explain", "error.txt")[1].split())


def tied():
    model = nn.ModuleDict({"embed_tokens": nn.Embedding(9, 4), "lm_head": nn.Linear(4, 9, False)})
    model.lm_head.weight = model.embed_tokens.weight
    return model


@pytest.mark.parametrize("against", [None, "own.safetensors"])
def test_a_tied_weight_that_was_stored_once_is_not_called_lost(against):
    save_model(tied(), "own.safetensors")
    error = error_of(tied().load_state_dict, load_file("own.safetensors"))
    found = finding(ckptdiff.explain(error, against), "tensor-missing")
    assert "tied" in found.message and "strict=False" in found.fix.summary


def test_layers_that_the_model_is_now_built_without():
    error = error_of(tied().load_state_dict, tied().state_dict() | {"aux.bias": torch.ones(2)})
    assert "built with more" in finding(ckptdiff.explain(error), "tensor-unexpected").message
