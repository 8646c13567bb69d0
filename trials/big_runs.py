"""The big trainers' real saves: as they are, with an accident to a rank, or beside a bad export."""

from __future__ import annotations

import re
import shutil
import tempfile
from pathlib import Path
from random import Random

import torch
import transformers
from safetensors.torch import load_file, save_file

import ckptdiff
from trials.exports import FIXTURES, Record

SAVES = sorted(
    save
    for save in FIXTURES.glob("big-runs/*/*")
    if save.is_dir() and save.name != "base" and save.parent.name != "verl-lora"
)
_OF_A_RANK = re.compile(r".*\.distcp|model_optim_rng\.pt|consolidated.*|model_world.*|fp32\.pt")
Weights = dict[str, torch.Tensor]


def computes_the_truth(folder: Path, save: Path) -> bool:
    truth = load_file(save.parent / "truth.st")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    logits = model(truth["ids"]).logits[..., : truth["logits"].shape[-1]]
    return not any(report.values()) and torch.allclose(logits, truth["logits"], atol=2e-4)


def _pair(weights: Weights, random: Random, first: str, second: str) -> tuple[str, str]:
    name = random.choice([n for n in weights if n.endswith(f"{first}.weight")])
    return name, name.replace(first, second)


def _halves_swapped(weights: Weights, random: Random) -> None:
    gate, up = _pair(weights, random, "gate_proj", "up_proj")
    weights[gate], weights[up] = weights[up], weights[gate]


def _halves_interleaved(weights: Weights, random: Random) -> None:
    """Two ranks' fused matrices are put end to end, and that is cut in the middle."""
    gate, up = _pair(weights, random, "gate_proj", "up_proj")
    ranks = zip(weights[gate].chunk(2), weights[up].chunk(2), strict=True)
    weights[gate], weights[up] = map(torch.cat, ranks)


def _groups_ignored(weights: Weights, random: Random) -> None:
    """A matrix that is fused by groups is cut as if q, k and v followed each other."""
    query, key = _pair(weights, random, "q_proj", "k_proj")
    names = (query, key, key.replace("k_proj", "v_proj"))
    groups = len(weights[key]) // 4
    fused = torch.cat([weights[n].unflatten(0, (groups, -1)) for n in names], 1).flatten(0, 1)
    weights.update(zip(names, fused.split([len(weights[n]) for n in names]), strict=True))


def _rotary_order(weights: Weights, random: Random) -> None:
    for name in _pair(weights, random, "q_proj", "k_proj"):
        weights[name] = weights[name].unflatten(0, (-1, 2, 2)).transpose(1, 2).flatten(0, 2)


def _experts_repeated(weights: Weights, random: Random) -> None:
    for name in [n for n in weights if ".experts.2." in n]:
        weights[name] = weights[name.replace(".experts.2.", ".experts.0.")]


def _experts_lost(weights: Weights, random: Random) -> None:
    for name in [n for n in weights if ".experts.2." in n]:
        del weights[name]


def _padding_kept(weights: Weights, random: Random) -> None:
    for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        weights[name] = torch.nn.functional.pad(weights[name], (0, 0, 0, 5))


# Each with the words that must name it, and the saves that it can happen to.
MISTAKES = {
    "halves swapped": (_halves_swapped, r"gate_proj.weight is .*up_proj", ""),
    "halves interleaved": (_halves_interleaved, "gate_proj and up_proj, with their rows inter", ""),
    "groups ignored": (_groups_ignored, "k_proj and v_proj, with their rows inter", ""),
    "q and k order": (_rotary_order, "reorder these rows for rotary", ""),
    "experts repeated": (_experts_repeated, "expert 2 has those of expert 0", "moe"),
    "experts lost": (_experts_lost, r"lacks .*experts\.2\.", "moe"),
    "padding kept": (_padding_kept, "the vocabulary padding", "/whole"),
}
KINDS = ("healthy", "rank lost", "rank cut", *MISTAKES)


def _harm_a_rank(folder: Path, kind: str, random: Random) -> Path:
    """Of the newest step, which is then the only one."""
    for older in folder.glob("global_step_1"):
        shutil.rmtree(older)
    files = (path for path in sorted(folder.rglob("*")) if _OF_A_RANK.fullmatch(path.name))
    file = random.choice([path for path in files if path.stat().st_size])
    if kind == "rank lost":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[: random.randrange(file.stat().st_size * 9 // 10)])
    return file


def run_big_run(seed: int, number: int) -> Record:
    random, kind = Random(f"big run {seed} {number}"), KINDS[number % len(KINDS)]
    spoil, words, among = MISTAKES.get(kind, (None, "", ""))
    save = random.choice([each for each in SAVES if among in each.as_posix()])
    base = save.parent / "base"
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        if kind.startswith("rank"):
            file = _harm_a_rank(
                copy := Path(shutil.copytree(save, Path(scratch, "save"))), kind, random
            )
            result = ckptdiff.verify(copy, base)
            errors = [finding for finding in result.findings if finding.severity == "error"]
            right = len(errors) == 1 and file.name in errors[0].message
            right &= not ckptdiff.repair(copy, out, against=base).ok and not out.exists()
        else:
            ckptdiff.repair(save, out, against=base)
            if spoil:
                weights = load_file(out / "model.safetensors")
                spoil(weights, random)
                copies = {name: tensor.clone() for name, tensor in weights.items()}
                save_file(copies, out / "model.safetensors", {"format": "pt"})
            result = ckptdiff.verify(out, base, source=save)
            right = any(re.search(words, finding.message) for finding in result.findings)
            right = right and not result.source.faithful
            if not spoil:
                # DeepSpeed saves no settings, so those cannot be shown to be the same.
                faithful = None if "universal" in save.parent.name else True
                right = result.ok and result.source.faithful is faithful
                right = right and computes_the_truth(out, save)
    said = [finding.message for finding in result.findings if finding.severity != "note"]
    subject = f"{save.parent.name}/{save.name}"
    return {
        "number": number,
        "kind": f"big run: {kind}",
        "subject": subject,
        "right": right,
        "said": said,
    }
