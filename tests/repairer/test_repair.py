import errno
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ckptdiff
from fixtures.writers import tiny, tokenizer, train
from tests.support import (
    cli,
    config_of,
    digest,
    edit_config,
    editing_weights,
    logits,
    needs_safe_torch_load,
    rename_weights,
    saved,
    true_load,
)

pytestmark = pytest.mark.core


def test_a_sound_folder_is_copied_byte_for_byte():
    train(tiny(), "run", steps=2, tokenizer=tokenizer())
    result = ckptdiff.repair("run", "deep/er/out")
    assert (result.ok, result.output, result.applied) == (True, "deep/er/out", [])
    assert digest("deep/er/out") == digest("run/checkpoint-2")
    assert os.listdir("deep/er") == ["out"]


@needs_safe_torch_load
def test_a_repaired_checkpoint_resumes_as_if_nothing_had_happened():
    whole = train(tiny(), "run", steps=4).model
    rename_weights(lambda name: f"_orig_mod.{name}", "run/checkpoint-2")
    assert ckptdiff.repair("run/checkpoint-2", "out").ok
    resumed = train(tiny(seed=1), "resumed", steps=4, resume="out").model
    torch.testing.assert_close(logits(resumed), logits(whole))


def test_only_the_shards_that_change_are_rewritten():
    saved(saved(), "base")
    edit_config("base", vocab_size=90)
    saved(max_shard_size="20KB", folder="sharded")
    assert ckptdiff.repair("sharded", "out", "base", truncate_embeddings=True).ok
    before, after = digest("sharded"), digest("out")
    assert before.keys() == after.keys()
    assert sum(before[name] != after[name] for name in before if name.startswith("model-")) == 2
    true_load("out")


@needs_safe_torch_load
def test_a_bin_folder_keeps_its_container_and_its_shared_storage():
    model = saved(tiny(tie_word_embeddings=True))
    Path("ckpt/model.safetensors").unlink()
    torch.save({f"module.{k}": v for k, v in model.state_dict().items()}, "ckpt/pytorch_model.bin")
    assert ckptdiff.repair("ckpt", "out").ok
    state = torch.load("out/pytorch_model.bin", weights_only=True)
    assert state["lm_head.weight"].data_ptr() == state["model.embed_tokens.weight"].data_ptr()
    assert torch.equal(logits(true_load("out")), logits(model))


@pytest.mark.parametrize("name", ["bare.safetensors", "bare.pt", "bare.bin"])
def test_a_file_name_gets_the_bare_state_dict(name):
    model = saved()
    assert ckptdiff.repair("ckpt", name).not_carried == ["config.json", "generation_config.json"]
    state = load_file(name) if name.endswith("safetensors") else torch.load(name)
    torch.testing.assert_close(dict(state), dict(model.state_dict()), atol=0, rtol=0)


def test_dtype_and_shard_size():
    model = saved()
    assert ckptdiff.repair("ckpt", "out", dtype="bfloat16", max_shard_size="10KB").ok
    assert len(list(Path("out").glob("model-0*"))) > 3 and config_of("out")["dtype"] == "bfloat16"
    loaded = true_load("out").bfloat16().state_dict()
    torch.testing.assert_close(loaded, model.bfloat16().state_dict(), atol=0, rtol=0)


def test_what_can_be_fixed_is_written_though_errors_remain():
    saved()
    with editing_weights() as weights:
        weights["model.norm.weight"][0] = torch.nan
    edit_config(vocab_size=7)
    assert cli("repair", "ckpt", "--dry-run")[0] == 1 and os.listdir() == ["ckpt"]
    code, text, _ = cli("repair", "ckpt", "-o", "out")
    assert code == 1 and "PARTLY REPAIRED" in text and config_of("out")["vocab_size"] == 100


@pytest.mark.parametrize("output", ["ckpt", "link", "dangling", "ckpt/inside", "link/inside"])
@pytest.mark.parametrize("dry_run", [False, True])
def test_the_output_may_not_exist_or_lie_in_the_input(output, dry_run):
    saved()
    os.symlink("ckpt", "link")
    os.symlink("nowhere", "dangling")
    before = digest("ckpt")
    with pytest.raises(ckptdiff.CkptdiffError, match=r"already exists|inside the input"):
        ckptdiff.repair("ckpt", output, dry_run=dry_run)
    assert digest("ckpt") == before


def test_a_model_folder_needs_a_config():
    torch.save(tiny().state_dict(), "raw.pt")
    with pytest.raises(ckptdiff.CkptdiffError, match="no config"):
        ckptdiff.repair("raw.pt", "out")
    assert os.listdir() == ["raw.pt"]


def interfere(monkeypatch, action):
    """Do something in the middle of a repair: as its first file is synced."""
    real = os.fsync

    def once(descriptor):
        monkeypatch.setattr(os, "fsync", real)
        action()

    monkeypatch.setattr(os, "fsync", once)


@pytest.mark.parametrize(
    ("failure", "code"), [(OSError(errno.ENOSPC, "No space left"), 2), (KeyboardInterrupt(), 130)]
)
def test_an_interrupted_repair_leaves_nothing(monkeypatch, failure, code):
    def fail():
        raise failure

    saved()
    interfere(monkeypatch, fail)
    assert cli("repair", "ckpt", "-o", "out")[0] == code
    assert os.listdir() == ["ckpt"]


def test_an_input_that_changes_underneath_is_noticed(monkeypatch):
    saved()
    interfere(monkeypatch, lambda: saved(tiny(seed=1)))
    with pytest.raises(ckptdiff.CkptdiffError, match="changed while"):
        ckptdiff.repair("ckpt", "out")
    assert os.listdir() == ["ckpt"]


@pytest.mark.parametrize("output", ["out", "out.pt"])
def test_of_two_repairs_at_once_the_first_to_finish_stands(monkeypatch, output):
    saved()
    saved(tiny(seed=1), "rival")
    interfere(monkeypatch, lambda: ckptdiff.repair("rival", output))
    with pytest.raises(ckptdiff.CkptdiffError, match="already exists"):
        ckptdiff.repair("ckpt", output)
    assert ckptdiff.compare("rival", output).ok
