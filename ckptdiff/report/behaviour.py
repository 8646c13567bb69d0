"""What --run adds to a report."""

from __future__ import annotations

from ckptdiff.core.results import Behaviour, BehaviourBesideSource, OwnBehaviour
from ckptdiff.report.page import Page, number


def figures(behaviour: Behaviour, names: tuple[str, str] = ("A", "B")) -> str:
    facts = []
    if behaviour.kl is not None:
        facts += [f"KL {number(behaviour.kl)}", f"the same top choice in {behaviour.top1:.0%}"]
    elif behaviour.output_error is not None:
        facts.append(f"the outputs are {number(behaviour.output_error)} apart in relative L2")
    if behaviour.loss_a is not None and behaviour.loss_b is not None:
        facts.append(
            f"loss {behaviour.loss_a:.2f} for {names[0]} and {behaviour.loss_b:.2f} for {names[1]}"
        )
    return f"on {behaviour.sample}: {', '.join(facts) or 'their outputs cannot be compared'}"


def side_by_side(page: Page, behaviour: Behaviour, every_token: bool) -> None:
    page.labelled("Run", [figures(behaviour)])
    for place, cause in enumerate(behaviour.causes):
        word = "diverges" if cause.fault and not place else "also" if cause.fault else "differs"
        page.heading(
            word, f"at {cause.module}" if cause.module else "", "error" if cause.fault else "strong"
        )
        page.paragraph(cause.cause)
    if every_token and behaviour.tokens and not behaviour.same:
        page.heading("Tokens", "where the two differ most")
        rows = [
            (repr(t.context), repr(t.top_a), repr(t.top_b), number(t.kl)) for t in behaviour.tokens
        ]
        page.table(("after", "A", "B", "KL"), rows, numeric=1)


def on_its_own(
    page: Page, behaviour: OwnBehaviour | BehaviourBesideSource | None, against: str | None
) -> None:
    if behaviour is None:
        return
    loss = "" if behaviour.loss is None else f": loss {behaviour.loss:.2f}"
    lines = [f"on {behaviour.sample}{loss}"]
    if isinstance(behaviour, BehaviourBesideSource):
        lines = [figures(behaviour, ("the source", "this one"))]
    if beside := behaviour.against:
        verdict = "behaves like" if beside.same else "differs from"
        lines.append(f"{verdict} {against}, {figures(beside, (against or 'A', 'this one'))}")
        lines += [cause.cause for cause in beside.causes if not cause.fault]
    page.labelled("Run", lines)
