"""One target for each parser. A target takes any bytes; all it may raise is CkptdiffError.

Where a format has checksums or spans several files, the first byte picks a real checkpoint and one
of its files, and the rest takes that file's place, or its pickle's. So mutations reach the code
behind the container, and go on through verify's rules.
"""

import contextlib
import io
import json
import zipfile
from functools import cache
from pathlib import Path

from ckptdiff import explainer, verifier
from ckptdiff.diagnosis import Options
from ckptdiff.diagnosis.training import Training
from ckptdiff.errors import CkptdiffError
from ckptdiff.expected import Cache
from ckptdiff.explainer.text import decoded
from ckptdiff.history.logs import Logs
from ckptdiff.loaders import open_checkpoint
from ckptdiff.loaders.datasets import rows_of
from ckptdiff.loaders.tokenizer import read_vocabulary
from ckptdiff.preflight import Data
from ckptdiff.stats import Workers
from ckptdiff.storage import Location
from ckptdiff.storage.memory import MemoryFolder

FIXTURES = Path(__file__).parents[1] / "fixtures"
SEEDS = Path(__file__).parent / "seeds"
OPTIONS = Options(workers=Workers(1), cache=Cache(on_disk=False))
TRAINER = "ddp/trainer/checkpoint-2"
PICKLES = [
    (TRAINER, "optimizer.pt"),
    (TRAINER, "training_args.bin"),
    (TRAINER, "scheduler.pt"),
    ("partitions/fsdp/dcp", ".metadata"),
    ("partitions/fsdp/ranks", "model_rank1.pt"),
    ("partitions/zero2/ckpt/global_step1", "*model_states.pt"),
    ("partitions/zero2/ckpt/global_step1", "*rank_1*optim_states.pt"),
    ("partitions/zero3/ckpt/global_step1", "*rank_0*model_states.pt"),
    ("partitions/zero3/ckpt/global_step1", "*rank_0*optim_states.pt"),
]
JSON_FILES = [
    "trainer_state.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "adapter_config.json",
]


@cache
def _files(folder):
    # Without a config, as building a model is transformers' parsing and not ours.
    paths = (path for path in (FIXTURES / folder).iterdir() if path.name != "config.json")
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


@cache
def _name(folder, pattern):
    return min((FIXTURES / folder).glob(pattern)).name


def _verify(files, name=None):
    folder = MemoryFolder("checkpoint-2", files)
    with contextlib.suppress(CkptdiffError):
        checkpoint = open_checkpoint(Location("input", folder, name and folder.files[name]))
        result = verifier.verify(checkpoint, None, OPTIONS)
        json.dumps(result.to_dict(), allow_nan=False)
        assert str(result).replace("\n", "").isprintable()
        return checkpoint


def _with_pickle(archive, pickle):
    if not archive.startswith(b"PK"):
        return pickle
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            new.writestr(name, pickle if name.endswith("data.pkl") else old.read(name))
    return out.getvalue()


def _pickle_of(archive):
    if not archive.startswith(b"PK"):
        return archive
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        return opened.read(next(n for n in opened.namelist() if n.endswith("data.pkl")))


def safetensors(data):
    """The first byte says whether the header's length is made to fit."""
    header, _, values = data[1:].partition(b"\0")
    fitted = len(header).to_bytes(8, "little") + header + values
    _verify({"model.bin": fitted if data[:1] == b"\1" else data[1:]}, "model.bin")


def torch_zip(data):
    _verify({"model.bin": data}, "model.bin")


torch_legacy = torch_zip  # the same entry, from other seeds


def training_pickles(data):
    folder, pattern = PICKLES[data[0] % len(PICKLES) if data else 0]
    files, name = _files(folder), _name(folder, pattern)
    _verify(files | {name: _with_pickle(files[name], data[1:])})


def json_files(data):
    name = JSON_FILES[data[0] % len(JSON_FILES) if data else 0]
    files = {
        "model.safetensors": (SEEDS / "safetensors.bin").read_bytes(),
        "scheduler.pt": _files(TRAINER)["scheduler.pt"],
        name: data[1:],
    }
    renamed = {
        "model.safetensors.index.json": "a.safetensors",
        "adapter_config.json": "adapter_model.safetensors",
    }
    files[renamed.get(name, "model.safetensors")] = files.pop("model.safetensors")
    if checkpoint := _verify(files):
        read_vocabulary(checkpoint.folder)
        logs = Logs()
        for _ in range(2):
            logs.advance("checkpoint-2", 2, Training(checkpoint))
        logs.finish()


def error_text(data):
    with contextlib.suppress(CkptdiffError):
        explainer.explain(decoded(data), None, OPTIONS)


def data_rows(data):
    name = ("d.jsonl", "d.csv", "d.txt")[data[0] % 3 if data else 0]
    folder = MemoryFolder("", {name: data[1:]})
    with contextlib.suppress(CkptdiffError):
        list(rows_of(folder.files[name], Data(Location(name, folder)).choose))


def _seeds(prefix):
    return [path.read_bytes() for path in sorted(SEEDS.glob(f"{prefix}*"))]


def _safetensors_seeds():
    (whole,) = _seeds("safetensors")
    end = 8 + int.from_bytes(whole[:8], "little")
    return [b"\0" + whole, b"\1" + whole[8:end] + b"\0" + whole[end:]]


def _json_seeds():
    index = {"metadata": {}, "weight_map": {"a.weight": "a.safetensors"}}
    adapter = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 4,
        "alpha_pattern": {},
        "rank_pattern": {},
    }
    adapter |= {"target_modules": ["a"], "modules_to_save": None}
    run = _files("gpt2-run/checkpoint-4")
    known = run | {
        JSON_FILES[1]: json.dumps(index).encode(),
        JSON_FILES[4]: json.dumps(adapter).encode(),
    }
    return [bytes([number]) + known[name] for number, name in enumerate(JSON_FILES)]


TARGETS = {
    "safetensors": (safetensors, _safetensors_seeds),
    "torch_zip": (torch_zip, lambda: _seeds("zip")),
    "torch_legacy": (torch_legacy, lambda: _seeds("legacy")),
    "training_pickles": (
        training_pickles,
        lambda: [
            bytes([n]) + _pickle_of(_files(f)[_name(f, p)]) for n, (f, p) in enumerate(PICKLES)
        ],
    ),
    "json_files": (json_files, _json_seeds),
    "error_text": (
        error_text,
        lambda: [
            *_seeds("error"),
            *(path.read_bytes() for path in FIXTURES.glob("stories/*/error.txt")),
        ],
    ),
    "data_rows": (
        data_rows,
        lambda: [
            b'\0{"input_ids": [1, 2], "text": "a"}\n[3]\n',
            b'\0[\n{"text": "a"}\n]',
            b'\1title\n\nlabel;text\n1;"a ""b""\nc"\n',
            b"\2\xff\xfea\0\n\0",
        ],
    ),
}
