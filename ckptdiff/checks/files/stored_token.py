from __future__ import annotations

from ckptdiff.core.names import listing
from ckptdiff.diagnosis import Case, Effects, Rule, advice
from ckptdiff.diagnosis.training import ARGUMENTS

TOKEN = Rule(
    "access-token-stored",
    "warning",
    "training_args.bin holds an access token in clear.",
    "Trainer pickles its arguments as they are, and `push_to_hub` uploads the file. ckptdiff "
    "names the field and never shows its value.",
    "Revoke the token if the folder was shared, and delete the file; a resume does not need it.",
)


def check(case: Case) -> Effects:
    fields = [
        field
        for field, value in case.training.arguments.items()
        if isinstance(field, str) and isinstance(value, str) and _is_secret(field, value)
    ]
    if fields:
        yield TOKEN.found(
            f"{ARGUMENTS} holds an access token in {listing(fields)}. Anyone with the folder can "
            "read it.",
            advice(
                "delete the file before sharing, revoke the token if you have, and log in instead"
            ),
            about_files=[ARGUMENTS],
            fields=fields,
        )


def _is_secret(field: str, value: str) -> bool:
    # Fields such as eos_token hold a tokenizer's tokens, and "<HUB_TOKEN>" is a mask.
    named = field.endswith(("hub_token", "auth_token", "hf_token", "access_token", "api_key"))
    looks_like_one = value.startswith("hf_") and len(value) > 30 and value[3:].isalnum()
    return looks_like_one or (named and bool(value) and not value.startswith("<"))
