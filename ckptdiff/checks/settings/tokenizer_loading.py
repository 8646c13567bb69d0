"""Whether transformers loads the tokenizer, and as it was saved."""

from __future__ import annotations

from dataclasses import replace

from ckptdiff.backends import Environment, Unavailable
from ckptdiff.backends.readings import SAMPLE_TEXTS, Encoding, Refused
from ckptdiff.core.releases import release_of
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Skipped, advice, lossless, undecided
from ckptdiff.diagnosis.shared_rules import FOREIGN_TOKENIZER, TOKENIZER_INVALID, VERSION
from ckptdiff.diagnosis.token_values import tables_of
from ckptdiff.diagnosis.tokens import quoted
from ckptdiff.loaders.side_files import SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG
from ckptdiff.model import Model
from ckptdiff.model.trials import field_at_fault, with_tokenizer_as_saved

_PLAIN_SAMPLES = 2  # releases differ over odd spaces, and published models live with that


def check(case: Case) -> Effects:
    if not case.side_files.has_sound_tokenizer_files:
        return
    try:
        yield from _loading(case, case.model)
    except Unavailable as reason:
        yield Skipped("the tokenizer and the chat template", str(reason))


def _loading(case: Case, model: Model) -> Effects:
    environment = case.options.environment
    library = f"transformers {environment.version('transformers')}"
    settings = model.json(TOKENIZER_CONFIG) or {}
    try:
        tokenizer = model.tokenizer
    except Refused as refusal:
        said = f"{library} raises when it loads the tokenizer or encodes a text: {refusal}."
        yield _respelled(case, model, said) or _refused(model, said, refusal)
        return
    if tokenizer.file_refusal:
        yield TOKENIZER_INVALID.found(
            f"tokenizers {environment.version('tokenizers')} refuses {TOKENIZER}: "
            f"{tokenizer.file_refusal}. {library} rebuilds it, but other programs will not.",
            advice("upgrade tokenizers, or copy the file again from where it was saved"),
            about_files=[TOKENIZER],
        )
    elif dropped := _dropped(case, model):
        yield dropped
    elif (
        _by_another_release(case, model)
        and (how := _apart(tokenizer.encoding, tokenizer.as_saved))
        and not _apart_by_its_casing(model)
    ):
        said = (
            f"Another release saved the tokenizer. {library} builds it as {tokenizer.class_name}, "
            f"which {how} {TOKENIZER} says, so the model gets different input than in training."
        )
        yield _respelled(case, model, said) or VERSION.found(
            said,
            advice("load it with PreTrainedTokenizerFast, or with the release that saved it"),
            severity="warning",
        )
    of_5 = {
        "extra_special_tokens as a list": isinstance(settings.get("extra_special_tokens"), list),
        "the class TokenizersBackend": settings.get("tokenizer_class") == "TokenizersBackend",
    }
    if any(of_5.values()) and not environment.has_transformers_4:
        yield VERSION.found(
            f"{TOKENIZER_CONFIG} has {' and '.join(filter(of_5.get, of_5))}, which transformers 4 "
            "cannot read.",
            advice("for 4.x, repair with --python and that environment"),
        )


def _refused(model: Model, said: str, refusal: Refused) -> Diagnosis:
    files = [name for name in (TOKENIZER, TOKENIZER_CONFIG) if name in model.folder.files]
    fix = advice("copy its files again from where they were saved, or upgrade transformers")
    if fault := field_at_fault(model, (TOKENIZER_CONFIG, SPECIAL_TOKENS), lambda m: m.tokenizer):
        said += f" The cause is {fault}: it works without that."
        fix = advice(f"correct {fault.field} in {fault.file} by hand")
    return TOKENIZER_INVALID.found(
        f"{said} The weights do not depend on it.",
        fix,
        about_files=files or model.tokenizer_copies,
        severity="error",
        error=str(refusal),
    )


def _dropped(case: Case, model: Model) -> Diagnosis | None:
    """An older tokenizer_config.json has its own list of added tokens, and that one wins."""
    stated, settings = case.side_files.vocabulary, dict(model.json(TOKENIZER_CONFIG) or {})
    lost = stated.tokens_from(model.tokenizer.size) if stated else {}
    if not lost or settings.pop("added_tokens_decoder", None) is None:
        return None
    if model.with_files({TOKENIZER_CONFIG: settings}).tokenizer.size <= max(lost):
        return None
    message = (
        f"{TOKENIZER_CONFIG} is from before {quoted(lost.values())} were added, and transformers "
        "goes by it: the loaded tokenizer lacks them, and splits them into pieces."
    )
    if (tables := tables_of(case)) and tables.rows <= max(lost):
        possibilities = {
            "it was trained without them": f"copy the {TOKENIZER} that it was trained with",
            "with them": "find the weights that have their rows",
        }
        message += f" The embedding has only {tables.rows:,} rows, too few for them."
        return FOREIGN_TOKENIZER.found(
            message, undecided(possibilities), severity="warning", about_files=[TOKENIZER]
        )
    return FOREIGN_TOKENIZER.found(
        message,
        lossless(
            f"drop the old list of added tokens from {TOKENIZER_CONFIG}",
            "the tokenizer's other files have them all",
            f"if training gave tokens other roles, {TOKENIZER_CONFIG} does not know of it",
        ),
        fixed=case.draft.with_files({TOKENIZER_CONFIG: settings}),
    )


def _by_another_release(case: Case, model: Model) -> bool:
    by_5 = "backend" in (model.json(TOKENIZER_CONFIG) or {})
    if case.options.environment.has_transformers_4:
        return by_5
    return not by_5 and release_of(model.config.get("transformers_version"))[:1] == (4,)


def _apart(loaded: Encoding, saved: Encoding | None) -> str | None:
    if saved is None:
        return None
    # Tokenizers for several languages rebuild their opening from their settings, as they should.
    if (bool(loaded.before), bool(loaded.after)) != (bool(saved.before), bool(saved.after)):
        return f"puts {loaded.before} before a text and {loaded.after} after it, unlike what"
    pairs = zip(loaded.samples[:_PLAIN_SAMPLES], saved.samples, SAMPLE_TEXTS, strict=False)
    return next((f"tokenizes {text!r} differently than" for x, y, text in pairs if x != y), None)


def _apart_by_its_casing(model: Model) -> bool:
    """Every release lets do_lower_case override tokenizer.json, so training saw the same input."""
    settings = model.json(TOKENIZER_CONFIG) or {}
    if not isinstance(lower := settings.get("do_lower_case"), bool):
        return False
    other = model.with_files({TOKENIZER_CONFIG: settings | {"do_lower_case": not lower}})
    return not _apart(other.tokenizer.encoding, other.tokenizer.as_saved)


def _respelled(case: Case, model: Model, message: str) -> Diagnosis | None:
    if not (fixed := with_tokenizer_as_saved(model)):
        return None
    before, after = (each.json(TOKENIZER_CONFIG) or {} for each in (model, fixed))
    witness = f"this release then encodes the sample texts as {TOKENIZER} says"
    if case.options.environment.python and not _same_at_home(model, fixed):
        return None
    changes = ", ".join(
        field for field in {**before, **after} if before.get(field) != after.get(field)
    )
    return VERSION.found(
        message,
        lossless(f"rewrite {changes} in {TOKENIZER_CONFIG}", witness),
        severity="error",
        fixed=case.draft.with_files({TOKENIZER_CONFIG: after}),
        about_files=[TOKENIZER_CONFIG],
    )


def _same_at_home(model: Model, fixed: Model) -> bool:
    """Fixing it for another interpreter must not spoil it for this one."""
    home = Environment(cache=model.environment.remembers)
    try:
        before = replace(model, environment=home).tokenizer
    except Refused:
        return True
    try:
        after = replace(fixed, environment=home).tokenizer
    except Refused:
        return False
    return after.digest == before.digest and after.encoding in (before.encoding, before.as_saved)
