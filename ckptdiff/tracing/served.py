"""With --server: the last step, from the project's result to what is served."""

from __future__ import annotations

from ckptdiff.backends import Unavailable
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.diagnosis.state import Server
from ckptdiff.serving import check_server
from ckptdiff.tracing.answering import runnable
from ckptdiff.tracing.checking import Outcome
from ckptdiff.tracing.graph import Link, Node


def served_step(nodes: list[Node], server: Server) -> tuple[Node, Outcome]:
    """The server is checked against the model that has been through the most steps."""
    usable = [node for node in nodes if node.model and not node.is_export and node.found]
    usable = [n for n in usable if n.is_adapter or (n.model and n.model.config)]
    if not usable:
        raise CkptdiffError("--server needs a model that transformers can run, and none is here")
    exported = {parent for node in nodes if node.is_export for parent in node.parents}
    result = max(
        usable,
        key=lambda n: (n in exported and bool(n.parents), len([*n.ancestors()]), n in exported),
    )
    roots = (each for each in result.ancestors() if not (each.parents or each.run))
    base = next((each.model for each in roots if each is not result.origin), None)
    try:
        checked = check_server(server, runnable(result), base)
    except Unavailable as reason:
        raise CkptdiffError(f"--server needs to run {result.path}, but {reason}") from reason
    evidence = f"Compared with {result.path}, {checked.result.summary}."
    exports = [node for node in nodes if node.is_export and result in node.parents]
    link = Link(
        "served",
        exports if len(exports) == 1 else [result],
        f"serves {checked.result.model}",
        evidence,
    )
    arguments = ["verify", result.argument, "--server", server.url]
    arguments += ["--server-model", server.model] if server.model else []
    outcome = Outcome(checked.findings, checked.skipped, checked_with=arguments)
    outcome.is_undecided = checked.result.same is None
    return Node(server.url, link=link), outcome
