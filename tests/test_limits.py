"""Past a limit comes a refusal, from a process that has little memory and little processor time."""

import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import ckptdiff
from fuzz.targets import SEEDS, TARGETS
from tests.support import edit_config, finding, saved

resource = pytest.importorskip("resource")


def capped_verify(path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (600 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    command = [sys.executable, "-m", "ckptdiff", "verify", path, "--json"]
    process = subprocess.run(command, preexec_fn=cap, capture_output=True)
    assert process.returncode == 1, process.stderr
    return json.loads(process.stdout)["findings"][0]


def archive(content):
    with zipfile.ZipFile("x.bin", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("x/data.pkl", content)
        file.writestr("x/version", "3")


def safetensors(length, header):
    Path("x.bin").write_bytes(length.to_bytes(8, "little") + header)


def doubling(value):
    for _ in range(60):
        value = (value, value)
    return value


def huge_pickle():
    archive(b"N.")
    content = Path("x.bin").read_bytes()
    size = content.index(b"PK\x01\x02") + 24
    Path("x.bin").write_bytes(content[:size] + (2**31).to_bytes(4, "little") + content[size + 4 :])


MANY = b'{"a":[' + b"[]," * 7_000_000 + b"0]}"
HOSTILE = {
    "header size": lambda: safetensors(2**31, b"{}"),
    "tensor count": lambda: safetensors(len(MANY), MANY),
    "pickle size": huge_pickle,
    "compressed pickle": lambda: archive(b"]" * 50_000_000),
    "nesting": lambda: archive(b"]" * 100_000 + b"a" * 99_999 + b"."),
    "a list that holds itself": lambda: archive(b"]2a."),
    "shared lists": lambda: torch.save(doubling(torch.ones(1)), "x.bin"),
    "a key to hash for ever": lambda: archive(b"}" + pickle.dumps(doubling(()), 2)[2:-1] + b"Ns."),
    "a key too deep to hash": lambda: archive(b"})" + b"\x85" * 900_000 + b"Ns."),
    "an expanded view": lambda: torch.save({"w": torch.ones(1).expand(2**20, 2**20)}, "x.bin"),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_past_a_limit(kind):
    HOSTILE[kind]()
    assert "limit" in capped_verify("x.bin")["message"]


@pytest.mark.parametrize(
    "content",
    [b"Nr\xff\xff\xff\x7f", b"\x96" + b"\0\0\0\0\x01\0\0\0", b"\x8e" + b"\0\0\0\0\x01\0\0\0"],
)
def test_a_few_bytes_cannot_reserve_gigabytes(content):
    archive(content)
    assert "cut off" in capped_verify("x.bin")["message"]


@pytest.mark.parametrize(
    "absurd",
    [
        {"num_hidden_layers": 10**9},
        {"hidden_size": 10**18},
        {"num_labels": 10**9},
        {"num_local_experts": 10**8},
        {"max_position_embeddings": 10**12},
        {"depths": [2, 10**9]},
    ],
)
def test_an_absurd_model_is_not_built(absurd):
    saved()
    edit_config(**absurd)
    assert "limit" in finding(ckptdiff.verify("ckpt"), "config-invalid").message


@pytest.mark.parametrize("name", TARGETS)
def test_fuzz_targets_survive_their_seeds_and_every_crash_found(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    target = TARGETS[name]
    crashes = [path.read_bytes() for path in (SEEDS.parent / "crashes").glob(f"{name}-*")]
    for content in (*target.seeds(), *crashes):
        target.run(content)
