"""What PEFT can tell us about an adapter, as plain data that JSON can hold."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class AdapterLoad:
    """What PeftModel.from_pretrained would do. Names are as an adapter file has them."""

    refusal: str | None = None  # the error that it raises before it looks at any tensor
    dropped: list[str] = field(default_factory=list)  # stored, and given no place
    missing: list[str] = field(default_factory=list)  # asked for by the config, and not stored
    mismatched: dict[str, list[list[int]]] = field(default_factory=dict)  # [found, expected]
    shared: list[list[str]] = field(default_factory=list)  # groups that load into one tensor
    stops: bool = False  # whether it raises an error over the tensors, rather than a warning

    @property
    def fits(self) -> bool:
        return not (self.refusal or self.dropped or self.missing or self.mismatched)
