import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptdiff
from fixtures.writers import tiny, train
from tests.support import (
    assert_healthy,
    assert_mends,
    assert_not_mended,
    edit_json,
    finding,
    logits,
    needs_safe_torch_load,
    problems,
    saved,
    true_load,
    weights_of,
)

pytestmark = pytest.mark.core

WEIGHTS, INDEX = Path("ckpt/model.safetensors"), Path("ckpt/model.safetensors.index.json")


def sharded(model=None):
    return saved(model, max_shard_size="20KB")


def shards():
    return sorted(Path("ckpt").glob("model-0*"))


def test_a_truncated_file_lists_what_was_cut_off():
    saved()
    WEIGHTS.write_bytes(WEIGHTS.read_bytes()[:-100])
    assert assert_not_mended("file-truncated").tensors == ("model.norm.weight",)
    with pytest.raises(ckptdiff.CkptdiffError, match="damaged"):
        ckptdiff.compare("ckpt", "ckpt")


@pytest.mark.parametrize(
    ("content", "rule"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1234\n", "lfs-pointer"),
        (b"<!DOCTYPE html><title>Sign in</title>", "file-unreadable"),
        (b"", "file-truncated"),
    ],
)
def test_what_a_failed_download_leaves(content, rule):
    saved()
    WEIGHTS.write_bytes(content)
    assert_not_mended(rule)
    assert ckptdiff.verify("ckpt").load is None


@pytest.mark.parametrize("which", [0, -1, -2])
def test_a_missing_shard_is_one_finding_and_never_a_shorter_model(which):
    sharded()
    lost = set(load_file(shards()[which]))
    shards()[which].unlink()
    assert set(assert_not_mended("file-missing").tensors) == lost


def test_an_index_cannot_point_outside_its_folder():
    sharded()
    outside = shutil.move(shards()[0], "outside.safetensors")
    listed = json.loads(INDEX.read_text())["weight_map"]
    edit_json(INDEX, weight_map=listed | dict.fromkeys(load_file(outside), f"../{outside}"))
    assert "outside the folder" in assert_not_mended("file-missing").message


@pytest.mark.parametrize("fault", ["absent", "cut", "other save", "lacks a shard", "wrong name"])
def test_the_index_is_rebuilt_from_the_shards(fault):
    model = sharded()
    assert_healthy()
    listed = json.loads(INDEX.read_text())["weight_map"]
    if fault == "absent":
        INDEX.unlink()
    elif fault == "cut":
        INDEX.write_text(INDEX.read_text()[:200])
    elif fault == "other save":
        edit_json(INDEX, weight_map=dict.fromkeys(listed, "model-00001-of-00001.safetensors"))
    elif fault == "lacks a shard":
        edit_json(INDEX, weight_map={k: v for k, v in listed.items() if v != shards()[1].name})
    else:
        edit_json(INDEX, weight_map=listed | {"ghost.weight": shards()[0].name})
    if fault == "other save":  # or the shards are the older ones, and the listed ones are lost
        assert "another save" in assert_not_mended("index-wrong").message
        assert ckptdiff.repair("ckpt", "out", weights=shards()[0].name).ok
        assert torch.equal(logits(true_load("out")), logits(model))
    else:
        assert_mends(model, ["index-wrong"])
    assert json.loads(Path("out", INDEX.name).read_text())["weight_map"] == listed


def test_an_index_left_beside_one_file():
    index = (sharded(), INDEX.read_text())[1]
    model = saved()
    INDEX.write_text(index)
    assert ckptdiff.repair("ckpt", dry_run=True).applied == []  # the shards may be on their way
    assert_mends(model, ["index-stale"], weights=WEIGHTS.name)


def test_an_old_file_that_shadows_shards_is_the_users_choice():
    old = saved(tiny(seed=1), "old")
    model = sharded()
    shutil.copy("old/model.safetensors", WEIGHTS)
    assert torch.equal(type(model).from_pretrained("ckpt").lm_head.weight, old.lm_head.weight)
    assert_not_mended("competing-weights")
    assert_mends(model, ["competing-weights"], weights=INDEX.name)


@needs_safe_torch_load
def test_no_other_fix_is_written_while_two_formats_disagree():
    saved(tiny(seed=1))
    model = tiny()
    torch.save(model.state_dict(), "ckpt/pytorch_model.bin")
    save_file(weights_of(), WEIGHTS)  # without its format entry, so that there is a fix to make
    assert not ckptdiff.repair("ckpt", "out").ok and not Path("out").exists()
    assert ckptdiff.repair("ckpt", "out", weights="pytorch_model.bin").ok
    assert torch.equal(true_load("out").lm_head.weight, model.lm_head.weight)


def test_an_ungathered_file_that_shadows_sound_shards_is_set_aside():
    model = sharded()
    WEIGHTS.write_bytes(b"")  # a newer save, of which nothing arrived
    assert_not_mended("file-truncated")
    save_file({name: torch.zeros(0) for name in model.state_dict()}, WEIGHTS, {"format": "pt"})
    assert_mends(model, ["competing-weights"])


def test_equal_copies_are_healthy_and_never_left_stale():
    model = saved()
    torch.save(model.state_dict(), "ckpt/pytorch_model.bin")
    assert_healthy()
    assert ckptdiff.repair("ckpt", "out", dtype="bfloat16").not_carried == ["pytorch_model.bin"]


def test_format_metadata_is_added_without_touching_values():
    model = saved()
    save_file(weights_of(), WEIGHTS)
    (applied,) = assert_mends(model, []).applied
    assert applied.rule == "format-metadata-missing"


def test_an_adapter_beside_weights_is_reported_and_left():
    saved()
    Path("ckpt/adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert problems(ckptdiff.verify("ckpt")) == ["adapter-beside-weights"]
    assert ckptdiff.repair("ckpt", "out").applied == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_in_an_encoding_that_transformers_refuses(encoding):
    model = saved()
    config = Path("ckpt/config.json")
    config.write_text(config.read_text(), encoding)
    with pytest.raises(OSError, match="not a valid JSON"):
        type(model).from_pretrained("ckpt")
    assert_mends(model, ["invalid-json"])


def test_a_broken_config_gives_its_position_and_can_be_replaced():
    model = saved(saved(), "base")
    Path("ckpt/config.json").write_text('{\n "model_type": "llama",\n}')
    assert "line" in assert_not_mended("invalid-json").message
    assert_not_mended(
        "invalid-json", against="base", ignore=["same-as-base"]
    )  # it has settings to lose
    Path("ckpt/config.json").write_text("")
    assert_mends(model, ["invalid-json"], against="base")


def test_damage_beyond_repair_names_the_newest_sound_checkpoint_of_the_run():
    train(tiny(), "run", steps=8)
    for step in (6, 8):
        weights = weights_of(f"run/checkpoint-{step}")
        weights["lm_head.weight"][0, 0] = torch.nan
        save_file(weights, f"run/checkpoint-{step}/model.safetensors", {"format": "pt"})
    Path("run/checkpoint-8/optimizer.pt").write_bytes(b"")
    result = ckptdiff.verify("run/checkpoint-8")
    assert problems(result) == ["file-truncated", "non-finite"]
    assert finding(result, "non-finite").evidence["sound_copy"] == "run/checkpoint-4"


@needs_safe_torch_load
def test_a_cut_file_gives_way_only_to_a_copy_that_provably_equals_it():
    model = saved()
    WEIGHTS.write_bytes(WEIGHTS.read_bytes()[:-8])
    torch.save(tiny(seed=1).state_dict(), "ckpt/pytorch_model.bin")
    assert_not_mended("file-truncated")
    torch.save(model.state_dict(), "ckpt/pytorch_model.bin")
    assert_mends(model, ["competing-weights"])


@pytest.mark.parametrize(
    "options", [{"output": "bare.pt"}, {"output": "out", "max_shard_size": "9KB"}]
)
def test_no_form_of_output_chooses_between_competing_weights(options):
    saved(tiny(seed=1), "old")
    sharded()
    shutil.copy("old/model.safetensors", WEIGHTS)
    result = ckptdiff.repair("ckpt", **options)
    assert (result.ok, result.output) == (False, None)


def test_one_name_in_two_shards_with_different_values():
    sharded()
    name, tensor = load_file(shards()[0]).popitem()
    extended = {k: v.clone() for k, v in load_file(shards()[1]).items()} | {name: tensor + 1}
    save_file(extended, shards()[1], {"format": "pt"})
    assert assert_not_mended("key-duplicate").tensors == (name,)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"])
@needs_safe_torch_load
def test_container_mismatch(name):
    model = saved()
    WEIGHTS.unlink()
    torch.save({"state_dict": model.state_dict(), "ema": model.state_dict()}, f"ckpt/{name}")
    assert_not_mended("container-mismatch")
    torch.save({"state_dict": model.state_dict()}, f"ckpt/{name}")
    assert_mends(model, ["container-mismatch"])


def test_ignoring_damage_does_not_make_a_repair_succeed():
    saved()
    WEIGHTS.write_bytes(WEIGHTS.read_bytes()[:-8])
    assert not ckptdiff.repair("ckpt", "out", ignore=["file-truncated"]).ok
