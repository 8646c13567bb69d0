"""The counts that a run prints."""

from collections import Counter
from collections.abc import Callable, Iterable

from tabulate import tabulate

from trials.promises import PROMISES
from trials.runner import Record


def _grouped(
    records: list[Record], keys: Callable[[Record], Iterable[str]]
) -> list[tuple[str, list[Record]]]:
    groups: dict[str, list[Record]] = {}
    for record in records:
        for key in keys(record):
            groups.setdefault(key, []).append(record)
    return sorted(groups.items())


def _broken(records: list[Record]) -> int:
    return sum(bool(record["broken"]) for record in records)


def _share(records: list[Record]) -> str:
    repaired = sum(record["repaired"] for record in records)
    return f"{repaired} of {len(records)} ({repaired / len(records):.0%})" if records else ""


def _failure(record: Record) -> str:
    accidents = "; ".join(f"{name} ({what})" for name, what in record["accidents"].items())
    against = "with" if record["against"] else "without"
    return "\n".join(
        [
            f"BROKEN  {record['workflow']} on {record['architecture']}, {against} --against: "
            f"{accidents or 'no accident'}",
            *(f"  {promise}: {why}" for promise, why in record["broken"].items()),
            f"  python -m trials --seed {record['seed']} --only {record['number']}",
        ]
    )


def _repairs(records: list[Record]) -> str:
    harmed = [r for r in records if r["harm"] and r["harm"]["kind"] != "none"]
    groups = _grouped(harmed, lambda r: r["accidents"] if len(r["accidents"]) == 1 else ["(pairs)"])
    rows = [
        (
            name,
            *(_share([r for r in group if bool(r["against"]) is b]) for b in (False, True)),
            _share(group),
        )
        for name, group in [*groups, ("all", harmed)]
    ]
    headers = ("Harmed by, and repaired with no flag", "Alone", "With --against", "Both")
    return tabulate(rows, headers)


def summary(records: list[Record]) -> str:
    workflows = _grouped(records, lambda record: [record["workflow"].partition("/")[0]])
    tested = Counter(promise for record in records for promise in record["tested"])
    broken = Counter(promise for record in records for promise in record["broken"])
    apart = Counter(outcome for record in records for outcome in record["apart"])
    architectures = {record["architecture"] for record in records}
    sections = [
        *(_failure(record) for record in records if record["broken"]),
        tabulate(
            [(name, len(group), _broken(group)) for name, group in workflows],
            ("Workflow", "Trials", "Broken"),
        ),
        tabulate(
            [(f"{name}: {text}", tested[name], broken[name]) for name, text in PROMISES.items()],
            ("Promise", "Trials", "Broken"),
        ),
        tabulate(sorted(apart.items()), ("Counted apart", "Trials")),
        _repairs(records),
        f"{len(records):,} trials on {len(architectures)} architectures; "
        f"{_broken(records):,} broke a promise",
    ]
    return "\n\n".join(sections)
