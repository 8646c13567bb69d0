"""The names and shapes in a failed load, in the wordings of torch and of transformers 4 and 5."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice, product

from ckptdiff.core.tensors import Shape
from ckptdiff.explainer.text import unwrapped_lines

_NAME = r"[\w.-]{1,400}"
_SHAPE = r"(?:torch\.Size)?\(?[\[(]([\d, ]{0,200})[\])]\)?"
_MISMATCHES = (
    rf"size mismatch for ({_NAME}): copying a param (?:with shape|of) {_SHAPE} from checkpoint, "
    rf"(?:the shape in current model is|where the shape is) {_SHAPE}",
    rf"- ({_NAME}): found shape {_SHAPE} in the checkpoint and {_SHAPE} in the model",
)
_QUOTE = "[\"'\ufffd]"
_KEYS = rf"((?: ?{_QUOTE}{_NAME}{_QUOTE} ?,?)+)"
_MISSING = (
    r"(?:Missing key\(s\) in state_dict|newly initialized|missing[_ ](?:adapter )?keys[\w ]{0,60})"
    rf"[:=] ?\[?{_KEYS}"
)
_UNEXPECTED = (
    r"(?:Unexpected key\(s\) in state_dict|not used when initializing \w{1,80}"
    rf"|unexpected[_ ]keys[\w ]{{0,60}})[:=] ?\[?{_KEYS}"
)
_ROW = re.compile(
    r"(?<![\w.{])((?:[\w.-]|\{[\d,. ]{1,200}\}){1,400}) \| (MISSING|UNEXPECTED|MISMATCH)\b"
    rf"(?: \| [\w -]{{1,60}}ckpt: ?{_SHAPE} vs model: ?{_SHAPE})?"
)
_MOST_NAMES = 200_000
_MOST_BRACES = 8


@dataclass
class PrintedReport:
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)  # stored, expected

    def __len__(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.mismatched)


def parse_load_report(text: str) -> PrintedReport:
    sentence, report = unwrapped_lines(text), PrintedReport()
    for wording in _MISMATCHES:
        for name, stored, expected in re.findall(wording, sentence):
            report.mismatched[name] = (_shape(stored), _shape(expected))
    for names, wording in ((report.missing, _MISSING), (report.unexpected, _UNEXPECTED)):
        for keys in re.findall(wording, sentence):
            names += re.findall(_NAME, keys)
    room = _MOST_NAMES
    for label, status, stored, expected in _ROW.findall(sentence) if "|" in sentence else ():
        if room <= 0:
            break
        unfolded = _unfolded(label, room) if label.count("{") <= _MOST_BRACES else []
        room -= len(unfolded)
        if status != "MISMATCH":
            (report.missing if status == "MISSING" else report.unexpected).extend(unfolded)
        elif stored or expected:
            report.mismatched |= dict.fromkeys(unfolded, (_shape(stored), _shape(expected)))
    report.missing = list(dict.fromkeys(report.missing))
    report.unexpected = list(dict.fromkeys(report.unexpected))
    return report


def _shape(text: str) -> Shape:
    return tuple(int(size) for size in re.findall(r"\d{1,12}", text))


def _unfolded(label: str, most: int) -> list[str]:
    """`layers.{0, 1}.x` and `layers.{0...31}.x` as the names that they stand for."""
    choices: list[Sequence[str | int]] = []
    for number, piece in enumerate(re.split(r"\{([^{}]*)\}", label)):
        if number % 2 == 0:
            choices.append([piece])
        elif span := re.fullmatch(r"(\d{1,4})\.+(\d{1,4})", piece):
            choices.append(range(int(span[1]), int(span[2]) + 1))
        else:
            choices.append(re.findall(r"\d{1,9}", piece))
    names = islice(product(*choices), most) if all(choices) else ()
    return ["".join(map(str, pieces)) for pieces in names]
