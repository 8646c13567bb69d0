import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model

import ckptdiff
from fixtures.writers import tiny, train
from tests.commands import printed
from tests.failures import train_short_of_memory
from tests.support import FIXTURES, IDS, assert_healthy, edit_json, finding, problems, saved

LAST = Path("run/checkpoint-4")
KEY = "model.layers.1.self_attn.k_proj.weight"


@contextlib.contextmanager
def editing(path):
    content = torch.load(path, "cpu", weights_only=False)
    yield content
    torch.save(content, path)


def with_gradient(model, name, change):
    """`change(gradient, step)` is what the optimizer gets to see."""
    steps = []

    def hook(parameter):
        steps.append(None)
        parameter.grad = change(parameter.grad, len(steps))

    model.get_parameter(name).register_post_accumulate_grad_hook(hook)
    return model


def lora(model):
    saved(model, "base")
    model.name_or_path = "base"
    return get_peft_model(
        model, LoraConfig(target_modules=["v_proj", "q_proj"], task_type="CAUSAL_LM")
    )


@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor"])
@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (lambda gradient, step: None, "gradient-never"),
        (lambda gradient, step: gradient * 0, "gradient-never"),
        (lambda gradient, step: gradient if step % 2 else None, "gradient-sometimes"),
    ],
)
def test_parameters_without_gradients_are_named(change, rule, optim):
    train(with_gradient(tiny(), KEY, change), "run", optim=optim, save_steps=4)
    result = ckptdiff.verify(LAST)
    assert problems(result) == [rule] and finding(result, rule).tensors == (KEY,)


def test_frozen_layers_make_a_name_uncertain():
    model = with_gradient(tiny(), KEY, lambda *_: None)
    model.model.layers[0].requires_grad_(False)
    train(model, "run")
    found = finding(ckptdiff.verify(LAST), "gradient-never")
    assert "uncertain" in found.message and found.tensors == ()


def test_lora_is_sound_and_its_dead_pieces_are_named():
    train(lora(tiny()), "run", warmup_steps=2)
    assert ckptdiff.timeline("run", strict=True).ok
    name = "base_model.model.model.layers.1.self_attn.v_proj.lora_A.default.weight"
    train(with_gradient(lora(tiny()), name, lambda *_: None), "dead")
    assert finding(ckptdiff.verify("dead"), "gradient-never").tensors == (
        name.replace(".default", ""),
    )


@pytest.mark.parametrize(
    "name", ["BertForMaskedLM", "GPT2LMHeadModel", "MarianMTModel", "T5ForConditionalGeneration"]
)
def test_sound_runs_of_other_architectures(name):
    model = saved(tiny(name), "base")
    train(type(model).from_pretrained("base"), "run", gradient_accumulation_steps=2)
    assert ckptdiff.timeline("run", strict=True).ok
    assert assert_healthy(LAST).resume == "yes"


def test_a_sound_run_of_two_processes_and_a_lost_rank():
    shutil.copytree(FIXTURES / "ddp", "ddp")
    assert ckptdiff.timeline("ddp/trainer", strict=True).ok
    counted = finding(
        assert_healthy(
            "ddp/accelerate", against="ddp/trainer/checkpoint-2", ignore=["same-as-base"]
        ),
        "step-counters-differ",
    )
    assert counted.evidence == {"optimizer_steps": 3, "scheduler_steps": 6}
    for folder, file in (
        ("trainer/checkpoint-4", "rng_state_1.pth"),
        ("accelerate", "random_states_0.pkl"),
    ):
        Path("ddp", folder, file).unlink()
        result = ckptdiff.verify(Path("ddp", folder))
        assert file in finding(result, "resume-loses-state").message and result.resume == "partly"


def test_frozen_parameters_in_a_hand_made_optimizer_are_no_warning():
    model, accelerator = saved(folder="base"), Accelerator(cpu=True)
    model.model.embed_tokens.requires_grad_(False)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    accelerator.save_state("state")
    assert finding(assert_healthy("state", against="base"), "gradient-never").tensors == (
        "model.embed_tokens.weight",
    )


def test_moments_that_are_not_finite():
    train(tiny(), "run")
    with editing(LAST / "optimizer.pt") as optimizer:
        optimizer["state"][9]["exp_avg_sq"][0, 0] = torch.inf
    result = ckptdiff.verify(LAST)
    found = finding(result, "moments-non-finite")
    assert (found.tensors, found.evidence["sound_copy"], result.resume) == (
        (KEY,),
        "run/checkpoint-2",
        "no",
    )
    assert ckptdiff.repair(LAST, "weights.safetensors").ok


def test_an_optimizer_of_a_deeper_model():
    train(tiny(), "run")
    train(tiny(num_hidden_layers=3), "other")
    shutil.copy("other/checkpoint-4/optimizer.pt", LAST)
    assert problems(ckptdiff.verify(LAST)) == ["optimizer-mismatch"]


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "trainer_state.json"])
def test_files_of_two_saves(name):
    train(tiny(), "run")
    shutil.copy(f"run/checkpoint-2/{name}", LAST)
    assert problems(ckptdiff.verify(LAST)) == ["step-counters-differ"]


def test_a_resume_that_started_the_optimizer_afresh():
    train(tiny(), "run", steps=2)
    Path("run/checkpoint-2/optimizer.pt").unlink()
    train(tiny(), "run", resume="run/checkpoint-2")
    assert "from scratch" in finding(ckptdiff.verify(LAST), "step-counters-differ").message


def test_skipped_float16_steps_are_no_restart():
    """The recorded GPU run skipped one step; without its restarts, that is all that shows."""
    shutil.copytree(FIXTURES / "stories/batch-restart/checkpoint-27", "checkpoint-27")
    edit_json("checkpoint-27/trainer_state.json", train_batch_size=16)
    with editing("checkpoint-27/optimizer.pt") as optimizer:
        for slots in optimizer["state"].values():
            slots["step"] -= 26
    assert finding(assert_healthy("checkpoint-27"), "steps-skipped").evidence["skipped_steps"] == 1


def test_a_batch_size_found_before_the_first_step_is_harmless():
    train_short_of_memory(tiny(), lambda call, _: call == 1, per_device_train_batch_size=4)
    assert finding(assert_healthy(LAST), "training-restarted").evidence["batch_sizes"] == [4, 3]


def test_a_best_checkpoint_that_is_gone():
    train(tiny(), "run", steps=6)
    state = json.loads(Path("run/checkpoint-6/trainer_state.json").read_text())
    scores = [{"step": step, "eval_loss": step} for step in (2, 4, 6)]
    edit_json(
        "run/checkpoint-6/trainer_state.json",
        best_model_checkpoint="run/checkpoint-2",
        log_history=state["log_history"] + scores,
    )
    assert not [f for f in ckptdiff.verify("run").findings if "best" in f.rule]
    shutil.rmtree("run/checkpoint-2")
    assert (
        finding(ckptdiff.verify("run"), "best-checkpoint-missing").evidence["best_surviving"]
        == "checkpoint-4"
    )


def test_a_stored_token_is_reported_and_never_shown():
    secret = "hf_" + "x" * 34
    train(tiny(), "run", hub_token=secret)
    assert secret.encode() in (LAST / "training_args.bin").read_bytes()
    for command in (["verify", LAST], ["verify", LAST, "--json"], ["timeline", "run", "--json"]):
        text = printed(0, *command)
        assert "access-token-stored" in text and secret not in text


def test_a_lora_classifier_saved_from_its_first_step_is_sound():
    saved(tiny("BertForPreTraining"), "base")  # which has a pooler, as the published ones do
    base = transformers.BertForSequenceClassification.from_pretrained("base", num_labels=3)
    model = get_peft_model(base, LoraConfig(target_modules=["query"], task_type="SEQ_CLS"))
    settings = {
        "max_steps": 2,
        "save_steps": 1,
        "warmup_steps": 1,
        "use_cpu": True,
        "report_to": [],
    }
    rows = [{"input_ids": IDS[0], "labels": 2}] * 8
    transformers.Trainer(
        model, transformers.TrainingArguments("run", **settings), train_dataset=rows
    ).train()
    assert problems(ckptdiff.timeline("run")) == []
