"""What each step must keep, and what the report makes of it."""

import json
import re
import shlex
import shutil
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from torch.nn.utils import prune

import ckptdiff
from fixtures.quantizers import WRITERS
from fixtures.writers import train
from tests.commands import printed
from tests.support import edit_json, logits, problems
from tests.tracing.project import (
    SIZES,
    TEMPLATE,
    base,
    faults,
    loaded,
    lora_run,
    merge,
    parents,
    save,
    words,
)


@pytest.fixture
def tokens():
    base()
    lora_run(tokens=(added := words("<tool>")))
    return added


def test_three_mistakes_are_each_named_once_and_the_next_command_mends_two(tokens):
    merged = merge("run/checkpoint-2", tokens=tokens)
    words().save_pretrained("merged")
    other = words()
    other.chat_template = "{{ messages }}"
    WRITERS["Q8_0.gguf"](merged, other, "model.gguf")
    report = json.loads(printed(1, "trace", ".", "--json"))
    assert [(each["path"], each["rule"]) for each in report["findings"]] == [
        ("merged", "tokenizer-mismatch"),
        ("merged", "merged-earlier-step"),
        ("model.gguf", "source-settings-differ"),
    ]
    (step,) = (each for each in report["steps"] if each["to"] == "merged")
    assert (step["from"], step["kind"], step["ok"]) == (
        ["base", "run/checkpoint-2"],
        "merged",
        False,
    )
    assert report["first_broken"] == "merged"
    printed(0, *report["next"])
    assert torch.equal(
        logits(loaded("merged-fixed")), logits(merge("run/checkpoint-6", "right", tokens=tokens))
    )


def test_a_healthy_project_in_bfloat16_is_ok(tokens):
    shutil.copytree("run/checkpoint-6", "final", ignore=shutil.ignore_patterns("*.pt*", "train*"))
    merged = merge("final", tokens=tokens, dtype=torch.bfloat16)
    WRITERS["Q4_0.gguf"](merged, tokens, "model.gguf")
    result = ckptdiff.trace(".", strict=True)
    assert result.ok and result.first_broken is None and all(step.ok for step in result.steps)
    assert parents(result)["model.gguf"] == ["merged"]
    edit_json("final/adapter_config.json", lora_alpha=64)
    assert ("final", "copies-differ") in faults(ckptdiff.trace("."))


def test_verify_tries_every_checkpoint_of_a_run(tokens):
    merge("run/checkpoint-2", tokens=tokens)
    assert "--adapter run " in printed(0, "verify", "merged")
    result = ckptdiff.verify("merged", adapter="run")
    assert problems(result) == ["merged-earlier-step"] and result.source.faithful
    assert result.source.adapter == "run/checkpoint-2"
    edit_json("run/checkpoint-6/trainer_state.json", best_model_checkpoint="run/checkpoint-2")
    assert ckptdiff.verify("merged", adapter="run", strict=True).ok


def test_an_adapter_that_was_stacked_on_a_merge_is_merged_into_that_again():
    base(), lora_run("sft"), merge("sft/checkpoint-6", "first")
    lora_run("dpo", seed=1, learning_rate=2e-3)
    merge("dpo/checkpoint-2", "second", start="first")
    result = ckptdiff.trace(".")
    assert faults(result) == [("second", "merged-earlier-step")]
    assert result.next[:4] == ["repair", "dpo/checkpoint-6", "--against", "first"]


def test_the_base_saved_in_place_of_the_trained_model():
    save(base(), "final")
    train(loaded("base"), "run", tokenizer=words())
    result = ckptdiff.trace(".")
    assert faults(result) == [("final", "export-of-base")]
    printed(0, *result.next)
    assert logits(loaded("final-fixed")).equal(logits(loaded(result.next[1])))


def test_a_prefix_that_made_the_load_miss_is_named_as_the_cause_of_an_untrained_export():
    model = base()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    Path("saves").mkdir()
    for epoch in (1, 2):
        ids = torch.arange(8)[None]
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        state = {"model": torch.compile(model).state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, f"saves/epoch_{epoch}.pt")
    exported = loaded("base")
    exported.load_state_dict(torch.load("saves/epoch_2.pt")["model"], strict=False)
    save(exported, "final")
    result = ckptdiff.trace(".")
    (untrained,) = (each for each in result.findings if each.rule == "export-of-base")
    assert "prefix" in untrained.message and "epochs 1 and 2" in str(result)
    printed(0, *result.next)
    assert logits(loaded(result.next[-1])).equal(logits(model.eval()))


def test_classes_that_a_copy_has_in_another_order_are_put_back_by_the_advised_flag():
    names = ["late delivery", "billing question", "a bug in the app"]
    model = transformers.AutoModelForSequenceClassification.from_config(
        transformers.LlamaConfig(
            **SIZES, num_hidden_layers=1, num_attention_heads=4, pad_token_id=0, num_labels=3
        )
    )
    model.config.id2label = dict(enumerate(names))
    save(model, "run/checkpoint-1"), save(model, "served")
    edit_json("served/config.json", id2label=dict(enumerate(sorted(names))))
    result = ckptdiff.trace("run", "served")
    assert "class 0 is 'a bug in the app'" in result.findings[0].message
    # The order may have been corrected on purpose, so no command is offered as it stands.
    (flag,) = re.findall("--set '.*'", str(result))
    assert not result.next
    printed(0, "repair", "served", *shlex.split(flag), "-o", "served-fixed")
    assert list(transformers.AutoConfig.from_pretrained("served-fixed").id2label.values()) == names


def test_a_head_that_training_never_saved_is_blamed_on_the_run_and_not_on_the_merge():
    base()
    kind = transformers.AutoModelForSequenceClassification
    lora = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(kind.from_pretrained("base"), lora).save_pretrained("adapter")
    again = peft.PeftModel.from_pretrained(kind.from_pretrained("base"), "adapter")
    save(again.merge_and_unload(), "merged")
    result = ckptdiff.trace(".")
    assert (result.first_broken, result.next) == ("adapter", [])
    assert [(f.rule, f.severity) for f in result.findings] == [
        ("adapter-incomplete", "error"),
        ("source-differs", "warning"),
    ]
    assert "task_type" in result.findings[0].message


def test_an_adapter_that_needs_a_resized_base_is_pointed_out_until_it_is_merged(tokens):
    with pytest.raises(RuntimeError, match="size mismatch") as failure:
        peft.PeftModel.from_pretrained(loaded("base"), "run/checkpoint-6")
    explained = ckptdiff.explain(str(failure.value), checkpoint="run/checkpoint-6")
    assert "'<tool>'" in str(explained) and "--merge-adapter" in str(explained)
    result = ckptdiff.trace(".")
    assert not faults(result) and "To load  run: call resize_token_embeddings(105)" in str(result)
    merge("run/checkpoint-6", tokens=tokens)
    assert not ckptdiff.trace(".").findings


def test_a_larger_tokenizer_of_another_model_is_one_cause_and_no_reason_to_grow_the_embedding():
    base()
    trained = train(loaded("base"), "run", 2, tokenizer=words()).model
    other = ["<unk>", *(f"other{number}" for number in range(120)), "the"]
    vocabulary = tokenizers.models.WordLevel({t: n for n, t in enumerate(other)}, "<unk>")
    foreign = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary)
    )
    foreign.chat_template = TEMPLATE
    save(trained, "release", foreign)
    assert "Next" not in printed(1, "verify", "release")
    beside = ckptdiff.verify("release", source="run/checkpoint-2")
    assert problems(beside) == ["source-settings-differ"] and "grow" not in str(beside)
    result = ckptdiff.trace(".")
    assert faults(result) == [("release", "tokenizer-mismatch")]
    printed(0, *result.next)
    assert transformers.AutoTokenizer.from_pretrained("release-fixed").vocab == words().vocab
    # The other way round, the copy has put right what the trainer saved.
    assert "Next" not in printed(1, "verify", "run/checkpoint-2", "--source", "release")


def test_a_merge_that_left_out_rslora_is_too_weak_and_not_absent():
    base()
    settings = {"r": 64, "target_modules": ["q_proj"], "init_lora_weights": False}
    peft.get_peft_model(
        loaded("base"), peft.LoraConfig(**settings, use_rslora=True)
    ).save_pretrained("adapter")
    retyped = peft.PeftModel.from_pretrained(
        loaded("base"), "adapter", config=peft.LoraConfig(**settings)
    )
    save(retyped.merge_and_unload(), "merged")
    (found,) = ckptdiff.trace(".").findings
    assert found.rule == "adapter-wrong-strength"
    assert "12.5%" in found.message and "with use_rslora and merged without" in found.message


def test_an_adapter_that_get_peft_model_reset_is_not_promised_whole():
    base(), lora_run()
    earlier = peft.PeftModel.from_pretrained(loaded("base"), "run/checkpoint-6")
    twice = peft.get_peft_model(earlier, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    assert logits(twice).equal(logits(loaded("base")))
    twice.save_pretrained("again")
    (found,) = (f for f in ckptdiff.trace(".").findings if f.rule == "adapter-names")
    assert "get_peft_model" in found.message and "earlier" in found.fix.caveat


def test_a_fault_of_the_whole_run_is_listed_once_and_repaired_in_the_final_model():
    model = base()
    prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.5)
    train(model, "run", tokenizer=words()).save_model("final")
    result = ckptdiff.trace("run", "final")
    assert [rule for _, rule in faults(result)] == ["layers-wrapped"]
    assert result.next == ["verify", "final"] and "ckptdiff repair final" in printed(
        1, *result.next
    )
    assert ckptdiff.repair("run", "resumable").output is None
    ckptdiff.repair("final", "fixed")
    assert logits(loaded("fixed")).equal(logits(model.eval()))


def test_what_an_earlier_attempt_left_in_the_folder_is_not_recommended():
    base()
    train(loaded("base"), "run", 8)
    save(train(loaded("base"), "run", 4, seed=1).model, "final")
    assert {rule for _, rule in faults(ckptdiff.trace("."))} == {"steps-backwards"}


def test_a_checkpoint_with_another_template_than_its_run_saved():
    base()
    train(loaded("base"), "run", 2, tokenizer=words()).save_model()
    Path("run/checkpoint-2/chat_template.jinja").write_text("{{ messages }}")
    assert problems(ckptdiff.verify("run/checkpoint-2")) == ["run-files-differ"]


def test_names_stay_text_in_the_tree():
    save(base("<b>\x1b[31m").bfloat16(), "copy")
    assert "\x1b" not in printed(0, "trace", ".", "--html", "page.html")
    page = Path("page.html").read_text()
    assert "&lt;b&gt;" in page and page.count("<details") == 2 and "A sample of every" in page
    assert "└─ copy" in printed(0, "trace", ".", "--markdown")


def test_a_new_head_does_not_hide_that_a_merge_has_none_of_the_training():
    base()
    kind = transformers.AutoModelForSequenceClassification
    lora = peft.LoraConfig(r=4, task_type="SEQ_CLS", init_lora_weights=False)
    peft.get_peft_model(kind.from_pretrained("base"), lora).save_pretrained("adapter")
    save(kind.from_pretrained("base"), "merged")
    result = ckptdiff.trace(".")
    assert [(f.path, f.rule) for f in result.findings] == [("merged", "export-of-base")]
    assert "--merge-adapter" in result.next


@pytest.mark.parametrize("adapted", ["base", "classifier"])
def test_a_classifier_beside_an_adapter_of_another_kind_is_no_export_of_the_base(adapted):
    base()
    kind = transformers.AutoModelForSequenceClassification
    save(kind.from_pretrained("base"), "classifier")
    model = loaded("base") if adapted == "base" else kind.from_pretrained("classifier")
    lora = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained("adapter")
    assert not any(each.rule == "export-of-base" for each in ckptdiff.trace(".").findings)
