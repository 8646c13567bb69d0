"""TRL's preference tuning, whole or with LoRA."""

from functools import partial
from typing import Any

from trials.training import Job, Workflow, run_trainer, trainer_arguments


def train(job: Job, lora: bool) -> Any:
    import datasets
    import peft
    import trl

    rows = [
        {"prompt": f"w{n} w{n + 1}", "chosen": f" w{n + 20} w{n + 40}", "rejected": f" w{n + 60}"}
        for n in range(3, 19)
    ]
    trainer = trl.DPOTrainer(
        job.model(),
        args=trl.DPOConfig(**trainer_arguments(job)),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=job.tokenizer(),
        peft_config=peft.LoraConfig(r=4, task_type="CAUSAL_LM") if lora else None,
    )
    return run_trainer(job, trainer)


WORKFLOWS = [
    Workflow(name, models, partial(train, lora=lora), resumes=True, takes_callbacks=True)
    for name, models, lora in (
        ("dpo", ["llama", "gpt2"], False),
        ("dpo/lora", ["llama", "qwen3"], True),
    )
]
