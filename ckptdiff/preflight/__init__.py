"""Checks a data set against a model, to find the rows that would end a run."""

from ckptdiff.preflight.check import check_data
from ckptdiff.preflight.rules import RULES
from ckptdiff.preflight.survey import Data

__all__ = ["RULES", "Data", "check_data"]
