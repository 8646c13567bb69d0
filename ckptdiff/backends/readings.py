"""What transformers makes of a tokenizer's and a processor's files, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field

# Each tries another step of a tokenizer. The first is what every tokenizer must get right.
SAMPLE_TEXTS = (
    "The river rose, and nobody in Little Marsh could remember a wetter winter.",
    "I don't think it's 12345.67 (or 2048%) - ask Dr. O'Neil!",
    "Café naïve Straße, Ελλάδα, Москва, 東京 🙂",
    " leading space",
    "def f(x):\n    return x  # two spaces\n\n\tend",
)


def text_around(token: str) -> str:
    """Tokenizers differ in what they do with the spaces beside an added token."""
    return f"a {token} b{token}c"


@dataclass(frozen=True)
class Encoding:
    before: list[str]  # the tokens put around every text
    after: list[str]
    samples: list[list[int]]  # without those


@dataclass(frozen=True)
class Template:
    """What a chat template writes: going by its syntax tree, or by rendering it."""

    refusal: str | None = None
    on_purpose: bool = False  # it may only be meant for other input
    digest: str = ""  # of the tree, so that comments and layout do not count
    tokens: list[str] = field(default_factory=list)  # the added tokens that it writes
    in_turns: list[str] = field(default_factory=list)  # those that can follow an answer's start
    ends_turn: list[str] = field(default_factory=list)  # each may come right after an answer
    start_tokens: int = 0  # how many it opens with
    rendered: str | None = None  # a short chat
    variables: list[str] = field(default_factory=list)  # every name that it uses


@dataclass(frozen=True)
class TokenizerReading:
    class_name: str
    size: int
    digest: str  # of the vocabulary
    added: dict[str, int]
    roles: dict[str, str]  # such as {"eos_token": "</s>"}
    special: list[str]  # left out when decoding
    options: dict[str, str | float]
    encoding: Encoding
    decoded: list[str]
    as_saved: Encoding | None  # by tokenizer.json alone, with no class of transformers
    file_refusal: str | None  # why the tokenizers library does not read that file
    templates: dict[str, Template]
    beside_added: dict[str, list[int]]  # the ids of `text_around` some of the added tokens
    marks_segments: bool  # whether token_type_ids tell the second text of a pair from the first

    @property
    def template_tokens(self) -> set[str]:
        """The added tokens that any of its chat templates writes."""
        return {token for template in self.templates.values() for token in template.tokens}


@dataclass(frozen=True)
class TokenizerTraits:
    has_template: bool
    end_token: str


@dataclass(frozen=True)
class ProcessorMisfit:
    made: list[int]  # the shape that the processor gives, and the one that the config implies
    wanted: list[int]
    error: str
    section: str  # of the config, such as "vision_config."; empty for the whole model
    interpolates: bool  # whether a caller can have the model take this size


@dataclass(frozen=True)
class UnknownClass:
    field: str  # such as "image_processor_type"
    stated: str
    usual: str  # the class that transformers has for this kind of model


class Refused(Exception):
    """The library raises when it loads these files, or on any use of what it has loaded."""
