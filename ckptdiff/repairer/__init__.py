"""Writes the draft that the rules leave, then checks what was written."""

from ckptdiff.repairer.contents import Storing
from ckptdiff.repairer.repair import repair

__all__ = ["Storing", "repair"]
