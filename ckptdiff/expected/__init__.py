"""What a config implies, asked of the installed transformers and remembered on disk.

Importing this package is cheap. Only its `live` subpackage imports torch and transformers, and
only when an answer is not in the cache.
"""

from ckptdiff.expected.answers import Blueprint, Headers, Prediction, Solution, Table, Unavailable
from ckptdiff.expected.cache import Cache, is_transformers_4, library_version
from ckptdiff.expected.model import ExpectedModel

__all__ = [
    "Blueprint",
    "Cache",
    "ExpectedModel",
    "Headers",
    "Prediction",
    "Solution",
    "Table",
    "Unavailable",
    "is_transformers_4",
    "library_version",
]
