"""What timeline finds where a run was resumed."""

import copy
import shutil

import pytest
import torch
from accelerate import Accelerator
from torch import nn

import ckptdiff
from fixtures.writers import tiny, train
from tests.support import finding, problems

IGNORE = ["shapes-unchecked"]


@pytest.mark.parametrize(
    ("changes", "severity", "word"),
    [
        ({"per_device_train_batch_size": 1}, "warning", "repeated or skipped"),
        ({"steps": 16}, "warning", "learning rate went from"),
        (
            {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2},
            "note",
            "from 2 to 1",
        ),
    ],
)
def test_an_argument_that_changed(changes, severity, word):
    train(tiny(), "run", 6)
    shutil.rmtree("run/checkpoint-6")
    train(tiny(), "run", **{"steps": 6} | changes, resume="run/checkpoint-4")
    result = ckptdiff.timeline("run")
    found = finding(result, "arguments-changed")
    assert found.severity == severity and word in found.message
    assert problems(result) == ["arguments-changed"] * (severity == "warning")
    compared = ckptdiff.compare("run/checkpoint-4", "run/checkpoint-6").settings
    assert {each.field for each in compared} == found.evidence["arguments"].keys()


def test_a_run_that_was_made_longer_in_another_folder():
    train(tiny(), "run", 6)
    train(tiny(), "longer", 12, resume="run/checkpoint-4")
    assert problems(ckptdiff.timeline("run")) == []
    assert finding(ckptdiff.timeline("longer"), "learning-rate-jumped").evidence["step"] in (4, 5)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))


def accelerate_run(start, stop, early=False, scheduled=False):
    accelerator, model = Accelerator(cpu=True), network()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    scheduler = scheduled and torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 12)
    if start and early:
        accelerator.load_state(f"run/step_{start}")
    model, optimizer = accelerator.prepare(model, optimizer)
    if start and not early:
        accelerator.load_state(f"run/step_{start}")
    for step in range(start + 1, stop + 1):
        accelerator.backward(model(torch.ones(8)).sum())
        optimizer.step(), optimizer.zero_grad()
        if scheduler:
            optimizer.param_groups[0]["lr"] = 1e-3 * (1 - (step - start) / 12)
        if step % 3 == 0:
            accelerator.save_state(f"run/step_{step}")


@pytest.mark.parametrize("early", [False, True])
def test_a_resume_that_restored_nothing(early):
    accelerate_run(0, 9)
    accelerate_run(9, 15, early)
    result = ckptdiff.timeline("run", ignore=IGNORE)
    assert problems(result) == ["resume-restored-nothing"] * early
    assert result.last_good == ("step_9" if early else "step_15")


def test_a_scheduler_that_was_never_saved():
    accelerate_run(0, 6, scheduled=True)
    accelerate_run(6, 9, scheduled=True)
    result, last = ckptdiff.timeline("run", ignore=IGNORE), ckptdiff.verify("run/step_9")
    assert finding(result, "learning-rate-jumped").evidence["step"] == 6
    assert result.resume == last.resume == "partly"
    assert "prepare" in finding(last, "resume-loses-state").fix.summary


def test_a_loss_that_jumps_at_a_checkpoint():
    rows = torch.arange(3, 11).repeat(16, 1)
    options = {"steps": 24, "save_steps": 18, "learning_rate": 1e-2}
    train(tiny(), "run", rows=rows, **options)
    assert ckptdiff.timeline("run", strict=True).ok
    shutil.rmtree("run/checkpoint-24")
    train(tiny(), "run", resume="run/checkpoint-18", **options)
    assert finding(ckptdiff.timeline("run"), "loss-jumped").evidence["step"] == 18


def test_weights_that_should_differ(tmp_path):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3)
    for epoch in range(1, 5):
        model(torch.ones(8)).sum().backward()
        optimizer.step(), scheduler.step()
        state = copy.deepcopy(model.state_dict()) if epoch != 3 else state  # noqa: F821
        rest = {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
        torch.save({"model": state, "ema": copy.deepcopy(state), **rest}, f"epoch_{epoch}.pt")
    result = ckptdiff.timeline(tmp_path, ignore=IGNORE)
    assert problems(result) == ["weights-repeated"] * 2
    assert "epoch_3.pt has exactly the weights of epoch_2.pt" in str(result)
