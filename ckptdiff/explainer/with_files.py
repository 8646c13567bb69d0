"""An error's text beside what verify finds in the checkpoint. Where both speak, the files win."""

from __future__ import annotations

import re
from dataclasses import replace

from ckptdiff.core.findings import errors_in
from ckptdiff.core.results import VerifyResult
from ckptdiff.core.run_results import ExplainResult

_WITHOUT_FILES = re.compile("not opened|file was opened|settles both")


def beside_verify(text: ExplainResult, files: VerifyResult) -> ExplainResult:
    errors = errors_in(files.findings)
    warnings = [finding for finding in files.findings if finding.severity == "warning"]
    found = {finding.rule for finding in (*errors, *warnings)}
    kept = [
        finding
        for finding in text.findings
        if finding.rule not in found and not (errors and finding.evidence.get("from_wording"))
    ]
    inferred = [line for line in text.inferred if not _WITHOUT_FILES.search(line)]
    if found and not text.ok:
        inferred.append("Nothing in the text ties those findings to this error.")
    said = ", ".join(sorted(found)) or "nothing wrong"
    return replace(
        text,
        findings=[*errors, *kept, *warnings],
        observed=[*text.observed, f"verify finds {said} in {files.checkpoint}."],
        inferred=inferred,
        skipped=[*text.skipped, *(each for each in files.skipped if each not in text.skipped)],
        checkpoint=files.checkpoint,
    )
