import contextlib
import hashlib
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file, save_file

import ckptdiff
from ckptdiff.backends import process
from ckptdiff.cli.main import run
from fixtures.writers import tiny

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "fixtures"
IS_V4 = transformers.__version__.startswith("4.")
only_v5 = pytest.mark.skipif(IS_V4, reason="describes transformers 5")
needs_safe_torch_load = pytest.mark.skipif(
    torch.__version__ < "2.6", reason="needs the weights_only load of torch 2.6"
)
IDS = torch.arange(3, 15).reshape(1, -1)


def saved(model=None, folder="ckpt", **options):
    model = tiny() if model is None else model
    model.save_pretrained(folder, **options)
    return model


def edit_json(path, drop=(), **changes):
    content = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({k: v for k, v in content.items() if k not in drop}))


def edit_config(folder="ckpt", **changes):
    edit_json(Path(folder, "config.json"), **changes)


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def weights_of(folder="ckpt"):
    return {k: v.clone() for k, v in load_file(Path(folder, "model.safetensors")).items()}


@contextlib.contextmanager
def editing_weights(folder="ckpt"):
    weights = weights_of(folder)
    yield weights
    weights = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
    save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})


def rename_weights(change, folder="ckpt"):
    with editing_weights(folder) as weights:
        renamed = {change(name): tensor for name, tensor in weights.items()}
        weights.clear()
        weights.update(renamed)


def problems(result):
    return [finding.rule for finding in result.findings if finding.severity != "note"]


def finding(result, rule):
    (found,) = (each for each in result.findings if each.rule == rule)
    return found


def digest(path):
    path = Path(path)
    files = sorted(p for p in path.rglob("*") if p.is_file()) if path.is_dir() else [path]
    return {str(p.relative_to(path)): hashlib.sha256(p.read_bytes()).hexdigest() for p in files}


def logits(model):
    inputs = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=IDS, **inputs)[0]


def true_load(folder, **options):
    """A real from_pretrained, which must have nothing to report."""
    model_class = getattr(transformers, config_of(folder)["architectures"][0])
    model, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    for parameter in model.parameters():  # mapped from the file, its alignment would sway rounding
        parameter.data = parameter.data.clone()
    return model


def assert_same_in_shards(checkpoint, **options):
    """A folder whose weights are one sound file gets the same findings once they are in shards."""
    if [path.name for path in Path(checkpoint).glob("*model*")] != ["model.safetensors"]:
        return
    if Path(checkpoint).name.startswith("checkpoint-"):
        return  # a copy would be no part of its run
    whole = ckptdiff.verify(checkpoint, **options)
    if not whole.load or any({"files", "bytes"} & f.evidence.keys() for f in whole.findings):
        return  # the fault is in how that very file was written
    shards = Path(shutil.copytree(checkpoint, Path(checkpoint).with_name("in-shards")))
    weights = weights_of(shards)
    Path(shards, "model.safetensors").unlink()
    save_torch_state_dict(
        weights, shards, max_shard_size=sum(t.nbytes for t in weights.values()) // 3
    )
    assert problems(ckptdiff.verify(shards, **options)) == problems(whole)
    shutil.rmtree(shards)


def assert_mends(sound, rules, checkpoint="ckpt", **options):
    """The faults are found, one repair restores `sound`'s logits, and a second changes nothing."""
    before = digest(checkpoint)
    assert_same_in_shards(checkpoint, against=options.get("against"))
    assert (
        problems(ckptdiff.verify(checkpoint, options.get("against"), ignore=["same-as-base"]))
        == rules
    )
    result = ckptdiff.repair(checkpoint, "out", **options)
    caveats = {each.fix.caveat for each in result.applied} - {None}
    assert result.ok and problems(result) == ["repair-unconfirmed"] * len(caveats), result.findings
    assert all(each.fix.witness for each in result.applied if each.fix.kind == "lossless")
    assert digest(checkpoint) == before
    assert torch.equal(logits(true_load("out")), logits(sound))
    assert ckptdiff.repair("out", "again").applied == []
    assert digest("again") == digest("out")
    return result


def assert_not_mended(rule, checkpoint="ckpt", **options):
    """One error, for which repair writes nothing."""
    assert_same_in_shards(checkpoint, **options)
    result = ckptdiff.verify(checkpoint, **options)
    assert [f.rule for f in result.findings if f.severity == "error"] == [rule]
    repair = ckptdiff.repair(checkpoint, "out", **options)
    assert not repair.ok and repair.output is None and not Path("out").exists()
    return finding(result, rule)


def assert_healthy(checkpoint="ckpt", **options):
    result = ckptdiff.verify(checkpoint, strict=True, **options)
    assert result.ok, result.findings
    return result


def cli(*arguments):
    """Exit code, stdout and stderr of a command run in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = run([str(argument) for argument in arguments])
    return code, out.getvalue(), err.getvalue()


@contextlib.contextmanager
def worker_after(code):
    """A worker of its own, which has run this code before its first question."""
    usual = process._START
    process.stop_workers()
    process._START = usual.replace("\nserve(", f"\n{code}\nserve(")
    try:
        yield
    finally:
        process._START = usual
        process.stop_workers()


def imports_of(*arguments):
    """The finished process, and the top-level packages that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "ckptdiff", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = (line for line in done.stderr.splitlines() if line.startswith("import time"))
    return done, {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
