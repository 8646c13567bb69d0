"""TRL's supervised fine-tuning: whole or with LoRA, on text or with a chat template's tokens."""

from functools import partial
from typing import Any

from fixtures.writers import tokenizer
from trials.training import Job, Workflow, run_trainer, trainer_arguments

TEMPLATE = (
    "{% for m in messages %}<|im_start|> {{ m['content'] }} <|im_end|> {% endfor %}"
    "{% if add_generation_prompt %}<|im_start|> {% endif %}"
)


def train(job: Job, lora: bool, chat: bool) -> Any:
    import datasets
    import peft
    import trl

    texts = [f"w{n} w{n + 20} w{n + 40} w{n + 60}" for n in range(3, 19)]
    rows: list[dict[str, Any]] = [{"text": text} for text in texts]
    arguments = trainer_arguments(job)
    if chat:
        source = tokenizer(added=["<|im_start|>"])
        source.add_special_tokens({"eos_token": "<|im_end|>"})
        source.chat_template = TEMPLATE
        source.save_pretrained(job.folder / "chat")
        arguments["chat_template_path"] = str(job.folder / "chat")
        roles = ("user", "assistant")
        rows = [{"messages": [{"role": r, "content": text} for r in roles]} for text in texts]
    adapter = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(
        job.model(),
        trl.SFTConfig(**arguments),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=job.tokenizer(),
        peft_config=adapter if lora else None,
    )
    return run_trainer(job, trainer)


WORKFLOWS = [
    Workflow(name, models, partial(train, lora=lora, chat=chat), resumes=True, takes_callbacks=True)
    for name, models, lora, chat in (
        ("sft", ["gemma2"], False, False),
        ("sft/chat", ["llama", "qwen3"], False, True),
        ("sft/lora", ["neox"], True, False),
        ("sft/lora-chat", ["llama"], True, True),  # TRL needs an untied `embed_tokens`
    )
]
