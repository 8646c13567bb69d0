"""What the commands return. `to_dict()` is exactly what `--json` prints."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from typing import Any, ClassVar, Literal

from ckptdiff.core.findings import Finding, Skipped, errors_in, failures_in

SCHEMA = 1

Resume = Literal["yes", "partly", "weights-only", "no"]
Status = Literal[
    "identical", "close", "tied", "ignored", "rebuilt", "cast", "changed", "reshaped", "only_a",
    "only_b",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    command: ClassVar[str]
    render: ClassVar[Callable[[Result, str], str]]  # handed in by the package, from above

    ok: bool
    """Whether the command exits with 0."""
    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    """Choices made on the user's behalf, such as which checkpoint of a run was taken."""
    ignored: list[Finding] = field(default_factory=list)
    """The findings that `--ignore` hid."""
    live: bool = False
    """Whether an input was an object in memory, which no suggested command can name."""
    settings_file: str | None = None
    """The pyproject.toml whose `[tool.ckptdiff]` was used."""

    def __post_init__(self) -> None:
        if failures_in(self.skipped):
            object.__setattr__(self, "ok", False)

    @property
    def error(self) -> str | None:
        """Why there is no verdict: a check failed to run, and the others found no error."""
        failures = [] if errors_in(self.findings) else failures_in(self.skipped)
        return "; ".join(f"could not check {f.check}: {f.reason}" for f in failures) or None

    @property
    def exit_code(self) -> int:
        return 0 if self.ok else 2 if self.error else 1

    def to_dict(self) -> dict[str, Any]:
        error = {"error": self.error} if self.error else {}
        return {"schema": SCHEMA, "command": self.command, **_strict(self), **error}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} ok={self.ok}>"

    def __str__(self) -> str:
        """The report, as the command prints it."""
        return self.render("as_text")

    def _repr_html_(self) -> str:
        return self.render("as_notebook_html")


def _strict(value: Any) -> Any:
    """Plain data for strict JSON, which has no NaN or infinity."""
    kind = type(value)
    if kind is str or kind is int or value is None:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if kind is list or kind is tuple:
        return [_strict(item) for item in value]
    if kind is dict:
        return {str(key): _strict(item) for key, item in value.items()}
    if is_dataclass(value):
        # A field that is named as a keyword ends in an underscore.
        return {name.removesuffix("_"): _strict(item) for name, item in vars(value).items()}
    return value


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int


@dataclass(frozen=True, kw_only=True, repr=False)
class InspectResult(Result):
    command: ClassVar[str] = "inspect"

    checkpoint: str
    layout: str
    parts: list[str]
    part: str
    step: int | None
    model_type: str | None
    files: list[str]
    parameters: int
    """Stored values; a tensor stored under two names counts once."""
    bytes: int
    parameters_by_dtype: dict[str, int]
    tensors: list[TensorInfo]


@dataclass(frozen=True)
class NonFiniteValues:
    nan: int
    inf: int
    first: list[list[int]]
    """The first few positions."""


@dataclass(frozen=True)
class Pattern:
    kind: str
    summary: str
    """What A's tensor is, in terms of B's."""
    origin: str | None = None
    """For a tensor that was moved: which of B's it is."""


@dataclass(frozen=True)
class TensorDiff:
    """For a reshaped tensor the statistics describe `overlap`, the block that both sides have."""

    name: str
    name_b: str | None
    status: Status
    shape_a: tuple[int, ...] | None
    shape_b: tuple[int, ...] | None
    dtype_a: str | None
    dtype_b: str | None
    max_abs: float | None = None
    l2: float | None = None
    rel_l2: float | None = None
    cosine: float | None = None
    changed_values: int | None = None
    norm_b: float | None = None
    overlap: tuple[int, ...] | None = None
    tied_to: str | None = None
    non_finite_a: NonFiniteValues | None = None
    non_finite_b: NonFiniteValues | None = None
    pattern: Pattern | None = None


@dataclass(frozen=True)
class SettingDiff:
    """A difference of meaning outside the weights. `file` is the usual home of such a setting."""

    file: str
    field: str
    a: Any  # as in the file, so of any JSON type
    b: Any
    effect: str


@dataclass(frozen=True)
class Divergence:
    module: str
    cause: str
    fault: bool = False
    """False for what training or another task's head would leave."""


@dataclass(frozen=True)
class ModuleError:
    module: str
    error: float
    limit: float
    """What the formats' rounding explains."""


@dataclass(frozen=True)
class TokenDifference:
    context: str
    top_a: str
    top_b: str
    kl: float


@dataclass(frozen=True)
class Behaviour:
    """Two models on one input. A figure that does not apply to them is None."""

    same: bool
    sample: str
    kl: float | None
    top1: float | None
    loss_a: float | None
    loss_b: float | None
    output_error: float | None
    first_divergence: Divergence | None
    causes: list[Divergence]
    modules: list[ModuleError]
    tokens: list[TokenDifference]
    rounding_kl: float | None = None
    """The KL that weight errors as large as the formats' rounding gave, where that was measured."""
    rounding_error: float | None = None
    """The same for `output_error`."""


@dataclass(frozen=True)
class OwnBehaviour:
    sample: str
    loss: float | None
    """As the default fixes would leave the checkpoint, apart from those that the run proved."""
    against: Behaviour | None = None
    """With MODEL as A."""


@dataclass(frozen=True)
class BehaviourBesideSource(Behaviour):
    """With the source as A. It has the fields of OwnBehaviour too."""

    loss: float | None = None
    against: Behaviour | None = None


@dataclass(frozen=True)
class SourceCheck:
    name: str
    adapter: str | None
    faithful: bool | None
    """None if not all of it could be decided."""
    summary: str
    strength: float | None = None
    """How many times the adapter is in the checkpoint."""


@dataclass(frozen=True)
class ServerCheck:
    url: str
    model: str
    same: bool | None
    """Whether it computes what the local model does; None if undecided."""
    summary: str
    program: str | None
    precision: str | None
    kl: float | None
    requests: int


@dataclass(frozen=True, kw_only=True, repr=False)
class CompareResult(Result):
    command: ClassVar[str] = "compare"

    a: str
    b: str
    shapes_only: bool
    counts: dict[str, int]
    """How many tensors have each status."""
    tensors: list[TensorDiff]
    same_weights: bool = False
    settings: list[SettingDiff] = field(default_factory=list)
    behaviour: Behaviour | None = None


@dataclass(frozen=True)
class Mismatch:
    name: str
    found: tuple[int, ...]
    expected: tuple[int, ...]


@dataclass(frozen=True)
class LoadReport:
    missing: list[str]
    unexpected: list[str]
    mismatched: list[Mismatch]


@dataclass(frozen=True)
class DeeperCheck:
    arguments: list[str]
    """Of `ckptdiff verify`."""
    question: str


@dataclass(frozen=True, kw_only=True, repr=False)
class VerifyResult(Result):
    command: ClassVar[str] = "verify"

    checkpoint: str
    layout: str
    parts: list[str]
    step: int | None
    against: str | None
    model_class: str | None
    transformers_version: str | None
    """The verdict holds for this version."""
    judged_by: str | None = None
    """The library whose load was tried, with its version; None if there was no model."""
    load: LoadReport | None
    behaviour: OwnBehaviour | BehaviourBesideSource | None = None
    source: SourceCheck | None = None
    server: ServerCheck | None = None
    resume: Resume | None = None
    """Whether training can be resumed from it; None if neither Trainer nor Accelerate wrote it."""
    deeper: list[DeeperCheck] = field(default_factory=list)
    """What is worth checking next, if nothing was found."""


@dataclass(frozen=True, kw_only=True, repr=False)
class RepairResult(Result):
    command: ClassVar[str] = "repair"

    checkpoint: str
    output: str | None
    dry_run: bool
    applied: list[Finding]
    not_carried: list[str]
    """Files and parts of the input that the output lacks."""
    model_class: str | None = None
    """What the output was verified as; None if only its files and values were checked."""
    judged_by: str | None = None
    loss_before: float | None = None
    loss_after: float | None = None
    fits_model: bool | None = None
    """Whether the output also loads into MODEL; None if none was given."""
    transformers_version: str | None


@dataclass(frozen=True)
class RuleInfo:
    name: str
    severity: str
    summary: str
    explanation: str
    fix: str
    example: str


@dataclass(frozen=True, kw_only=True, repr=False)
class RulesResult(Result):
    command: ClassVar[str] = "rules"

    rules: list[RuleInfo]
