"""TRL's forms of a row: a prompt with a completion, or with a chosen and a rejected answer."""

from __future__ import annotations

from dataclasses import dataclass

from ckptdiff.core.checkpoint import Config
from ckptdiff.loaders.datasets import Row

PROMPT, TOOLS = "prompt", "tools"
ANSWERS = ("completion", "chosen", "rejected")


@dataclass(frozen=True)
class Chat:
    messages: list[Config]
    tools: object

    @property
    def text(self) -> str:
        """What its messages say, without the template's own tokens."""
        return "\n".join(text_of(message.get("content")) for message in self.messages)


@dataclass(frozen=True)
class Answered:
    """A plain prompt with its answer, to which TRL appends the end token."""

    text: str


def is_chat(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, dict) and ("content" in item or "role" in item) for item in value
    )


def form_in(spelled: dict[str, str]) -> list[str]:
    """`spelled` has the file's columns by their names in lower case."""
    answers = [name for name in ANSWERS if name in spelled]
    if not (PROMPT in spelled or {"chosen", "rejected"} <= spelled.keys()):
        return []
    return [spelled[name] for name in (PROMPT, *answers) if name in spelled]


def as_trained(row: Row, joined: bool) -> Row:
    """`joined` is for a model that reads a prompt and its answer as one sequence."""
    spelled = {name.lower(): name for name in row}
    tools = row.get(spelled.get(TOOLS, TOOLS))
    cells = {name: cell for name, cell in row.items() if name.lower() != TOOLS or len(row) == 1}
    answers = [spelled[name] for name in ANSWERS if name in spelled]
    if joined and answers and (prompt := spelled.get(PROMPT)):
        start = cells.pop(prompt)
        for name in answers:
            cells[f"{prompt} + {name}"] = _joined(start, cells.pop(name))
    elif joined:
        cells |= {name: _joined("", row[name]) for name in answers if isinstance(row[name], str)}
    return {n: Chat(cell, tools) if cell and is_chat(cell) else cell for n, cell in cells.items()}


def _joined(prompt: object, answer: object) -> object:
    if prompt is None or answer is None:
        return None
    if isinstance(prompt, str) and isinstance(answer, str):
        return Answered(prompt + answer)
    # Published preference data repeats the prompt as text, beside chats that hold it already.
    if isinstance(prompt, str) and is_chat(answer):
        return answer
    return prompt + answer if isinstance(prompt, list) and isinstance(answer, list) else {}


def text_of(content: object) -> str:
    if isinstance(content, list):
        return "".join(text_of(p.get("text") if isinstance(p, dict) else p) for p in content)
    return str(content or "")
