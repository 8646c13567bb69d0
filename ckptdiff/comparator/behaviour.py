"""What the worker measured of two models, in words."""

from __future__ import annotations

import json
import statistics
from typing import Any

from ckptdiff.core.config_edits import flat_fields
from ckptdiff.core.names import brief, count, listing, natural_sorted
from ckptdiff.core.results import Behaviour, Divergence, ModuleError, TokenDifference

Cause = dict[str, Any]

_UNRELATED, _RELATED = 0.2, 0.8  # cosines
_MOST_CAUSES = 20
_FAULTS = {
    "transposed": "{names} is transposed in B.",
    "rows-permuted": "{names} has the same rows in another order.",
    "columns-permuted": "{names} has the same columns in another order.",
    "scaled": "{names} in B is A's times {detail:g}.",
    "offset": "{names} in B is A's plus {detail:g}.",
    "zero": "{names} is all zeros in B.",
    "non-finite": "{names} holds NaN or infinity in {detail}.",
    "unrelated": "{names} is unrelated in the two, though the other weights are close.",
    "built-otherwise": "{names} computes something else from the same input and weights.",
}


def behaviour_of(measured: dict[str, Any]) -> Behaviour:
    causes = _in_words(_with_unrelated(measured["causes"], len(measured["modules"])), measured)
    if not (measured["same"] or causes):
        causes = [_unexplained(measured)]
    faults = [cause for cause in causes if cause.fault]
    return Behaviour(
        same=measured["same"],
        sample=measured["described"],
        kl=measured.get("kl"),
        top1=measured.get("top1"),
        loss_a=measured["loss_a"],
        loss_b=measured["loss_b"],
        output_error=measured["error"],
        first_divergence=next(iter(faults or causes), None),
        causes=[*faults[:_MOST_CAUSES], *(cause for cause in causes if not cause.fault)],
        modules=[ModuleError(**module) for module in measured["modules"]],
        tokens=[TokenDifference(*token) for token in measured.get("tokens", ())],
    )


def _with_unrelated(causes: list[Cause], modules: int) -> list[Cause]:
    """Long training moves every matrix far. One that went alone was replaced."""
    cosines = [cause["cosine"] for cause in causes if cause.get("judged")]
    if len(cosines) > modules / 4 and statistics.median(cosines) < _RELATED:
        return causes
    return [
        cause | {"kind": "unrelated"}
        if cause["kind"] == "changed" and cause["judged"] and cause["cosine"] < _UNRELATED
        else cause
        for cause in causes
    ]


def _in_words(causes: list[Cause], measured: dict[str, Any]) -> list[Divergence]:
    groups: dict[tuple[str, str], list[Cause]] = {}
    for cause in causes:
        apart = cause["kind"] not in ("moved", "reshaped")
        groups.setdefault((cause["kind"], str(cause["detail"]) * apart), []).append(cause)
    return [
        Divergence(
            group[0]["module"],
            _sentence(kind, group, measured),
            kind not in ("changed", "reshaped", "adapter"),
        )
        for (kind, _), group in groups.items()
    ]


def _sentence(kind: str, group: list[Cause], measured: dict[str, Any]) -> str:
    first, detail = group[0], group[0]["detail"]
    if kind == "config":
        return f"{_fields(detail)}. With A's value, B computes something else from there on."
    if kind == "tokenizer":
        a, b = (f"{text!r} as {ids}" for text, ids in detail)
        return f"The tokenizers differ: A's encodes {a}, where B's has {b}."
    tensors = list(dict.fromkeys(cause["tensor"] for cause in group))
    more = (
        f" So {'is' if len(tensors) == 2 else 'are'} {brief(tensors[1:], 3)}."
        if tensors[1:]
        else ""
    )
    if kind == "moved":
        others = f" So were {count(len(tensors) - 1, 'more')}: {brief(tensors[1:], 2)}."
        others = f" {tensors[1]} is A's {group[1]['detail']}." if len(tensors) == 2 else others
        return f"{tensors[0]} in B is A's {detail}: it was moved.{others if tensors[1:] else ''}"
    if kind in _FAULTS:
        same = f" The same goes for {brief(tensors[1:], 3)}." if tensors[1:] else ""
        return _FAULTS[kind].format(names=tensors[0], detail=detail) + same
    if kind == "reshaped":
        return f"{tensors[0]} is {detail[0]} in A and {detail[1]} in B." + more.replace(
            "So", "Also reshaped"
        )
    if kind == "adapter":
        return f"The adapter changes {brief(tensors)}."
    errors = {module["module"]: module["error"] for module in measured["modules"]}
    moved = {cause["module"]: errors[cause["module"]] for cause in group}
    if len(tensors) == 1:
        return f"{tensors[0]} has other values, {first['distance']:.2g} apart in relative L2."
    most = max(natural_sorted(moved), key=moved.__getitem__)
    unlike = statistics.median(cause["cosine"] for cause in group) < _UNRELATED
    how = "unrelated values, as in another model" if unlike else "moved, as training moves them"
    return (
        f"The weights of {count(len(moved), 'module')} have {how}, from {tensors[0]} on. "
        f"Their outputs change by {statistics.median(moved.values()):.2g} in the median, and "
        f"most in {most} ({moved[most]:.2g})."
    )


def _fields(values: dict[str, list[Any]]) -> str:
    a, b = (flat_fields({field: pair[side] for field, pair in values.items()}) for side in (0, 1))
    return listing(
        [
            f"{field} is {json.dumps(a.get(field))} in A and {json.dumps(b.get(field))} in B"
            for field in {**a, **b}
            if a.get(field) != b.get(field)
        ],
        6,
    )


def _unexplained(measured: dict[str, Any]) -> Divergence:
    a, b = measured["shapes"]
    if measured["error"] is None or a != b:
        why = f"their outputs, {a} and {b}, are of another kind or size"
        return Divergence("", f"The modules that both have agree, but {why}.")
    return Divergence(
        "", "The modules that both have agree, so the two are put together differently."
    )
