"""What a library would do with a checkpoint, asked of the library itself.

Importing this package is cheap. torch and transformers are imported by the worker, a process of its
own, and only when an answer is not in the cache.
"""

from ckptdiff.judges.answers import Blueprint, Headers, Prediction, Solution, Table, Unavailable
from ckptdiff.judges.environment import Environment
from ckptdiff.judges.peft import PeftJudge
from ckptdiff.judges.protocol import Judge
from ckptdiff.judges.transformers import TransformersJudge

__all__ = [
    "Blueprint",
    "Environment",
    "Headers",
    "Judge",
    "PeftJudge",
    "Prediction",
    "Solution",
    "Table",
    "TransformersJudge",
    "Unavailable",
]
