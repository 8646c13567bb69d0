"""A PEFT adapter trained under Trainer."""

import copy
from collections.abc import Sequence
from typing import Any

import peft

from trials.training import Job, Workflow, with_trainer

_TASKS = {
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
}


def adapter_workflow(
    name: str, architectures: Sequence[str], config_class: str, **options: Any
) -> Workflow:
    def train(job: Job) -> Any:
        task = _TASKS.get(job.architecture.task)
        config = getattr(peft, config_class)(task_type=task, **copy.deepcopy(options))
        return with_trainer(job, peft.get_peft_model(job.model(), config))

    return Workflow(name, architectures, train, resumes=True, takes_callbacks=True)
