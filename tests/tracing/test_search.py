import os
from pathlib import Path

import pytest
import torch

import ckptdiff
from ckptdiff.tracing import search
from tests.commands import printed
from tests.tracing.project import base, faults


def found(*paths):
    return sorted(model.path for model in ckptdiff.trace(*paths).models)


def test_environments_hidden_folders_loops_and_data_are_passed_over():
    model = base("project/a")
    for folder in (".git/m", "env/lib/m", "node_modules/m"):
        model.save_pretrained(f"project/{folder}")
    Path("project/env/pyvenv.cfg").touch()
    Path("project/a/loop").symlink_to("..")
    Path("project/0-link").symlink_to("a")
    Path("project/train.bin").write_bytes(os.urandom(999))
    torch.save({"input_ids": torch.ones(4, 4), "mask": torch.ones(4, 4)}, "project/features.pt")
    torch.save(model.state_dict(), "project/weights.pt")
    assert found("project") == found("project", "project/a") == ["project/a", "project/weights.pt"]


def test_a_damaged_model_is_a_finding_and_another_programs_is_skipped():
    base("a"), base("b", seed=1)
    os.truncate("a/model.safetensors", 5000)
    Path("c").mkdir()
    Path("c/model.onnx").write_bytes(b"\x08\x08\x12\x07pytorch")
    result = ckptdiff.trace(".")
    assert faults(result) == [("a", "file-truncated")] and len(result.models) == 2
    assert any("ONNX" in each.reason for each in result.skipped)


@pytest.mark.parametrize(
    ("name", "is_a_run"),
    [
        ("epoch_{}", True),
        ("resnet50-step{}", True),
        ("fold{}_epoch3", False),
        ("v{}", False),
        ("epochs_{}", False),
    ],
)
def test_only_some_numbers_make_a_run(name, is_a_run):
    for number in (1, 2):
        base(name.format(number))
    steps = [model.step for model in ckptdiff.trace(".", shapes_only=True).models]
    assert steps == ([1, 2] if is_a_run else [None, None])


def test_too_much_or_nothing_is_refused(monkeypatch):
    assert "no model was found" in printed(2, "trace", ".")
    base("a"), base("b")
    monkeypatch.setattr(search, "MOST_MODELS", 1)
    assert "more than 1 models" in printed(2, "trace", ".")
    monkeypatch.setattr(search, "MOST_FILES", 1)
    assert "more than 1 files" in printed(2, "trace", ".")


def test_verify_on_a_project_lists_its_models():
    base("project/outputs/a"), base("project/my model")
    said = printed(2, "verify", "project")
    assert "ckptdiff trace project" in said and "ckptdiff verify 'project/my model'" in said


def test_a_damaged_projector_is_reported_though_it_is_no_whole_model():
    base("model")
    Path("export").mkdir()
    Path("export/mmproj-f16.gguf").write_bytes(b"GGUF\x03\0\0\0" + bytes([1] + [0] * 9))
    assert faults(ckptdiff.trace(".")) == [("export/mmproj-f16.gguf", "file-truncated")]
