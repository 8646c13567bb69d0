"""What a backend measures when it runs models. It draws no conclusions from the figures."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.findings import Skipped
from ckptdiff.core.results import TokenDifference

FLOAT32_NOISE = 1e-5  # in relative L2, of float32 sums that are taken in another order


@dataclass(frozen=True)
class TensorHandle:
    """How the worker gets a tensor's bytes: from a local file, or by its number from the parent."""

    number: int
    dtype: str
    shape: list[int]
    path: str | None
    offset: int


@dataclass(frozen=True)
class AdapterToRun:
    settings: Config
    tensors: dict[str, TensorHandle]
    replaces: list[str]  # the base model's tensors of which it has its own
    rows: int | None  # if the vocabulary was resized for it


@dataclass(frozen=True)
class RunRequest:
    """A Model as it is sent to the worker, with what to run it on."""

    name: str
    config: Config
    class_name: str | None
    tensors: dict[str, TensorHandle]
    adapter: AdapterToRun | None
    folder: str  # with harmless copies of its tokenizer and processor
    has_tokenizer: bool
    device: str
    text: str
    most_tokens: int


@dataclass
class SampleUsed:
    described: str
    is_text: bool = False
    cut_to: int | None = None  # tokens, if the text was longer
    untried: list[Skipped] = field(default_factory=list)


@dataclass(frozen=True)
class Outputs:
    """One model's run."""

    sample: SampleUsed
    loss: float | None
    chance: float | None  # the loss of guessing
    non_finite_from: str | None  # the first module with NaN or infinity, if the output has them
    beyond_float16: dict[str, float]  # the first module with such an activation, and its size
    constant: bool


@dataclass(frozen=True)
class Scored:
    """The loss at each position of the sample, with these edits to the config."""

    edits: Config
    losses: list[float] | None


@dataclass(frozen=True)
class Distance:
    error: float  # relative L2, in the output that differs most
    kl: float | None  # None unless the outputs are logits

    def is_within(self, margin: float, other: Distance) -> bool:
        """`margin` is for the KL, which grows with the square of an error."""
        near = self.error <= math.sqrt(margin) * other.error
        return near and (self.kl or 0.0) <= margin * (other.kl or 0.0)


@dataclass(frozen=True)
class LayerError:
    """How far the result of a layer of A is from that of its twin in B."""

    module: str
    error: float
    place: int  # in the order of running
    tensors: list[str]  # the stored tensors of A that it computes with
    adapted: bool = False  # whether an adapter acts on it, on either side
    is_head: bool = False
    # The loader joins some stored tensors into one parameter, as it does with experts.
    joined_into: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ConfigEffect:
    """With A's values in these fields, B computes something else from this module on."""

    module: str
    place: int
    a: Config
    b: Config


@dataclass(frozen=True)
class Parting:
    """Where two modules whose layers cannot be exchanged first compute different things."""

    agreed: list[str]  # the layers before that, in the order of running
    between: list[list[str]]  # for each side, the layers without weights since the last of those
    module: str = ""  # empty if only their outputs differ
    twin: str = ""
    same_input: bool = False
    same_arguments: bool = False  # the further ones too, such as a mask
    descriptions: list[str] = field(default_factory=lambda: ["", ""])  # with their settings


@dataclass
class SideBySide:
    """Two models' runs on one sample. What does not apply to them is None."""

    sample: SampleUsed
    classes: list[str]
    shapes: list[list[int]]  # of the main outputs
    layers: list[LayerError]
    loss_a: float | None
    loss_b: float | None
    distance: Distance | None = None
    top1: float | None = None
    tokens: list[TokenDifference] = field(default_factory=list)
    # The largest distance of A from itself under random errors, and how many times it may be B's.
    noise: Distance | None = None
    noise_margin: float = 0.0
    share_of_new_tokens: float | None = None  # their probability, where one vocabulary is larger
    config_effects: list[ConfigEffect] = field(default_factory=list)
    encodings: list[str] | None = None  # where the two tokenizers first disagree on the sample
    processor_gap: float | None = None
    parting: Parting | None = None


@dataclass(frozen=True)
class Prompt:
    """A chat, for each model's own template; or a text that is continued as it stands."""

    chat: list[Config] = field(default_factory=list)
    text: str = ""
    answer: str | None = None  # that the data gives
    is_ended: bool = False  # whether training put the end token after that

    @property
    def shown(self) -> str:
        return self.text or str(self.chat[-1].get("content"))


@dataclass(frozen=True)
class Chatting:
    template: str | None  # in place of the tokenizer's own; empty for none
    ends: list[int]
    ends_as_tokenizer: bool = False  # also on the tokenizer's end token


@dataclass(frozen=True)
class Answered:
    text: str
    ended: bool
    nearest_end: float  # the highest probability of ending, anywhere in the text
    # For the answer that the data gives: its tokens' median probability, and that of its end.
    fit: float | None = None
    end: float | None = None


@dataclass(frozen=True)
class Token:
    text: str
    logprob: float
    id: int | None = None  # if the server says


@dataclass(frozen=True)
class Reply:
    """A server's greedy answer. What it does not reveal is None or empty."""

    prompt: Prompt
    text: str
    finish: str | None  # "stop" or "length"
    chosen: list[Token]
    tops: list[list[Token]]  # the likeliest tokens at each of those places
    prompt_tokens: int | None = None
    rendered: str | None = None
    prompt_ids: list[int] | None = None


@dataclass(frozen=True)
class Scores:
    """The local model on a server's prompt and its answer."""

    own_prompt: str
    own_ids: list[int]
    thinking: bool | None  # if the template has to be told so, to write what the server does
    their_prompt: str | None
    their_ids: list[int] | None
    answer: list[int]  # as far as its tokens could be told
    ends: list[int]
    end_chances: list[float]  # before each token of the answer, and after the last
    theirs: list[list[float]]  # the logprobs of the server's top tokens, at each place
    ours: list[list[float]]
