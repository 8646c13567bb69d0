"""An error's text, with the checkpoint at hand or with nothing else."""

from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_model
from torch import nn

import ckptdiff
from fixtures.writers import tokenizer
from tests.commands import printed
from tests.failures import error_of
from tests.support import cli, edit_config, edit_json, finding, problems, saved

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
    assert "--checkpoint CKPT" in " ".join(printed(1, "explain", "error.txt").split())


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


def test_a_field_that_the_reader_does_not_know_is_traced_to_its_file():
    saved()
    error = "TypeError: GenerationConfig.__init__() got an unexpected keyword argument 'novel'"
    assert not ckptdiff.explain(error, checkpoint="ckpt").ok
    edit_json("ckpt/generation_config.json", novel=1)
    found = finding(ckptdiff.explain(error, checkpoint="ckpt"), "reader-too-old")
    assert "generation_config.json has the field novel" in found.message


def test_a_model_type_that_the_reader_does_not_know():
    saved()
    edit_config(model_type="novel")
    error = error_of(transformers.AutoConfig.from_pretrained, "ckpt")
    assert problems(ckptdiff.explain(error)) == ["reader-too-old"]


def test_a_template_that_the_reader_does_not_look_for(tmp_path):
    saved()
    assert not ckptdiff.explain("Template error: template not found", checkpoint="ckpt").ok
    (tmp_path / "ckpt/chat_template.jinja").write_text("{{ messages }}")
    assert ckptdiff.explain("Template error: template not found", checkpoint="ckpt").ok


def test_a_file_that_is_looked_for_in_vain():
    saved()
    error = "ValueError: Can't find 'adapter_config.json' at 'ckpt'"
    found = finding(ckptdiff.explain(error, checkpoint="ckpt"), "file-not-found")
    assert "a whole model" in found.message


@pytest.mark.parametrize("kind", [torch.optim.Adam, partial(torch.optim.SGD, momentum=0.9)])
def test_moments_in_another_order_are_not_put_down_to_a_resize_alone(kind):
    parameters = [nn.Parameter(torch.ones(size)) for size in (2, 3)]
    first, second = kind(parameters), kind(parameters[::-1])
    sum(map(torch.sum, parameters)).backward()
    first.step()
    second.load_state_dict(first.state_dict())
    found = finding(ckptdiff.explain(error_of(second.step)), "optimizer-mismatch")
    assert "another order" in found.message


def test_an_entry_that_a_saved_state_lacks():
    optimizer = torch.optim.Adam(tied().parameters())
    error = error_of(optimizer.load_state_dict, {"state": {}})
    assert "param_groups" in finding(ckptdiff.explain(error), "state-entry-missing").message


@pytest.mark.parametrize(
    ("error", "rule"),
    [
        ("ValueError: Tokenizer class TokenizersBackend does not exist", "reader-too-old"),
        ("Error: invalid file magic", "server-refused"),
        ("lora key not loaded: blocks.0.q.lora_A.default.weight", "server-refused"),
        ("if metadata.get('format'):\nAttributeError: 'NoneType'", "format-metadata-missing"),
    ],
)
def test_errors_of_other_programs_and_releases(error, rule):
    assert problems(ckptdiff.explain(error)) == [rule]


def test_a_generation_config_that_loads_and_cannot_be_saved():
    settings = transformers.GenerationConfig()
    settings.do_sample, settings.temperature = False, 0.9
    error = error_of(settings.save_pretrained, "out")
    assert problems(ckptdiff.explain(error)) == ["generation-config-invalid"]


def test_mistakes_in_a_script_are_not_put_down_to_its_files():
    closure = partial(torch.add, torch.ones(2), torch.ones(3))
    errors = [
        error_of(lambda: nn.Linear(1, 1, bais=True)),
        error_of(open, "configs/config.json"),
        error_of(torch.optim.LBFGS(tied().parameters()).step, lambda: closure()),
    ]
    assert [problems(ckptdiff.explain(error)) for error in errors[:2]] == [[], []]
    saved()
    assert "optimizer-mismatch" not in problems(ckptdiff.explain(errors[2], "ckpt"))
    both = ckptdiff.explain(error_of(tied().load_state_dict, {}))
    assert "tied" not in finding(both, "tensor-missing").message


def test_a_lost_config_whose_error_does_not_name_it(tmp_path):
    saved()
    (tmp_path / "ckpt/config.json").unlink()
    error = error_of(transformers.AutoConfig.from_pretrained, "ckpt")
    assert "no config.json" in ckptdiff.explain(error, checkpoint="ckpt").findings[0].message
    assert "config.json is lost" in ckptdiff.verify("ckpt").findings[0].message


def test_a_lost_tokenizer_leads_to_its_repair(tmp_path):
    saved(folder="base")
    tokenizer().save_pretrained("base")
    saved()
    (tmp_path / "error.txt").write_text("ValueError: Couldn't instantiate the backend tokenizer")
    text = printed(0, "explain", "error.txt", "--checkpoint", "ckpt")
    assert "--against" in text and "Next" not in text
    text = printed(0, "explain", "error.txt", "--checkpoint", "ckpt", "--against", "base")
    assert "Next     ckptdiff repair ckpt --against base" in text and "file-not-found" not in text


@pytest.mark.parametrize(
    ("error", "rule", "said"),
    [
        (
            "has invalid ggml type 43\nfailed to read tensor info",
            "reader-too-old",
            "probably intact",
        ),
        ("gguf_init_from_file_ptr: failed to read key-value pairs", "server-refused", "cut off"),
        (
            "key not found in model: llama.context_length\nllama_model_load: failed",
            "server-refused",
            "lacks a setting",
        ),
        ("illegal split file idx: 1", "server-refused", "later file"),
        ("Can not map tensor 'model.layers.0.mlp.up_proj.SCB'", "server-refused", "bitsandbytes"),
        ("ValueError: vLLM does not yet support DoRA.", "server-refused", "plain LoRA"),
    ],
)
def test_the_wordings_of_servers_and_the_converter(error, rule, said):
    assert said in finding(ckptdiff.explain(error), rule).message
