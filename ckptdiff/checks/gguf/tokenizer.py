from __future__ import annotations

import re
from collections import Counter
from itertools import takewhile

from ckptdiff.convert.gguf.metadata import Metadata, metadata_of
from ckptdiff.convert.gguf.vocabulary import FILLER
from ckptdiff.core import formats
from ckptdiff.core.errors import one_line
from ckptdiff.diagnosis import Case, Effects, Rule, advice
from ckptdiff.diagnosis.needs import EVERY_NAME, needs, stored_as
from ckptdiff.diagnosis.shared_rules import FOREIGN_TOKENIZER, export_again
from ckptdiff.diagnosis.tokens import end_that_is_no_token, is_padded, quoted

TOKENIZER = Rule(
    "gguf-tokenizer",
    "error",
    "A GGUF's tokenizer is incomplete, or tokenizes differently than in training.",
    "llama.cpp refuses one without its tokens or its merges. It is a warning if the file loads: "
    "with no pre-tokenizer or end token named, or with a chat template's markers absent or stored "
    "as ordinary tokens.",
    "None: ckptdiff does not write GGUF. Fix the tokenizer that it came from, and convert again.",
)

_MARKER = re.compile(r"<[^<>\s]{1,60}>")
_A_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_MOST_CHARACTERS = 1 << 20
_ORDINARY, _BYTE = 1, 6
_WITHOUT_MERGES = ("kimi-k2",)


@needs(stored_as(formats.GGUF), EVERY_NAME)
def check(case: Case) -> Effects:
    metadata = metadata_of(case.checkpoint)
    if metadata.get("general.type", "model") != "model":
        return
    kind, tokens = metadata.get("tokenizer.ggml.model"), metadata.tokens
    if "token_embd.weight" not in case.draft.tensors or kind in ("none", "no_vocab"):
        return
    cut_by = metadata.get("tokenizer.ggml.pre")
    if kind is None or not tokens:
        yield TOKENIZER.found("It has no tokenizer, so llama.cpp refuses it.", export_again(case))
    elif kind == "gpt2" and "tokenizer.ggml.merges" not in metadata:
        if cut_by not in _WITHOUT_MERGES:
            yield TOKENIZER.found(
                "Its BPE tokenizer has no merges, so llama.cpp refuses it. Older converters drop "
                "them where tokenizer.json has them as pairs, as tokenizers 0.20 and later save.",
                advice("convert it again with a current llama.cpp"),
            )
    elif kind == "gpt2" and cut_by in (None, "default"):
        yield TOKENIZER.found(
            "Its BPE tokenizer names no tokenizer.ggml.pre of its own. llama.cpp then splits text "
            "by a default pattern, which is not the model's, and the answers get worse.",
            advice("convert it again with a current llama.cpp"),
            severity="warning",
        )
    stated = any(f"tokenizer.ggml.{end}_token_id" in metadata for end in ("eos", "eot"))
    if kind in ("llama", "gpt2") and tokens and not stated and tokens[2:3] != ["</s>"]:
        yield TOKENIZER.found(
            "It has no tokenizer.ggml.eos_token_id. llama.cpp then takes default ids for the start "
            "and the end of a text, which are other tokens in this vocabulary.",
            export_again(case),
            severity="warning",
        )
    if twice := [token for token, times in Counter(tokens).items() if times > 1 and token]:
        yield TOKENIZER.found(
            f"It lists {quoted(twice)} under more than one id, which some builds of llama.cpp "
            "abort on.",
            advice("remove the added tokens that the vocabulary has already, and convert again"),
            severity="warning",
        )
    yield from _of_template(metadata.get("tokenizer.chat_template"))
    # XLM-R's last row is that of its mask token, which the converter leaves unnamed.
    yield from _of_spare_rows(tokens, unnamed=int(metadata.architecture == "bert"))
    yield from _of_markers(case, metadata, tokens)
    yield from _of_bytes(case, metadata, tokens)


def _of_template(template: object) -> Effects:
    if not isinstance(template, str) or len(template) > _MOST_CHARACTERS:
        return
    import jinja2

    # Parsing runs none of it. transformers adds this tag, which llama.cpp knows too.
    plain = re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", template)
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except (jinja2.TemplateSyntaxError, RecursionError) as error:
        yield TOKENIZER.found(
            f"Its chat template does not parse ({one_line(error, 120).rstrip('.')}), so "
            "llama-server does not start with it.",
            advice("fix the source's template, and convert it again"),
        )


def _of_spare_rows(tokens: list[str], unnamed: int) -> Effects:
    rows, spare = len(tokens), sum(1 for _ in takewhile(FILLER.fullmatch, reversed(tokens)))
    if spare > unnamed and not is_padded(rows):
        yield FOREIGN_TOKENIZER.found(
            f"It has {rows - spare:,} tokens for {rows:,} rows, which does not look like padding. "
            "The model was probably converted with the base's tokenizer, from before tokens were "
            "added.",
            advice("save the tokenizer that it was trained with beside it, and convert it again"),
            severity="warning",
        )


def _of_bytes(case: Case, metadata: Metadata, tokens: list[str]) -> Effects:
    types = metadata.get("tokenizer.ggml.token_type")
    pairs = zip(tokens, types if isinstance(types, list) else (), strict=False)
    odd = [t for t, kind in pairs if kind == _BYTE and len(t) > 1 and not _A_BYTE.fullmatch(t)]
    if odd and metadata["tokenizer.ggml.model"] == "llama":
        yield TOKENIZER.found(
            f"Its byte tokens {quoted(odd)} are not spelled as <0x0A> is. llama.cpp looks a byte "
            "up by that spelling, and aborts on a text that needs one, such as a line break.",
            export_again(case),
        )


def _of_markers(case: Case, metadata: Metadata, tokens: list[str]) -> Effects:
    template, types = (metadata.get(f"tokenizer.{k}") for k in ("chat_template", "ggml.token_type"))
    if not (isinstance(template, str) and isinstance(types, list)):
        return
    if marker := end_that_is_no_token(template, tokens):
        yield TOKENIZER.found(
            f"The chat template ends a turn with {marker!r}, which is no token. Nothing stops "
            "generation there, so the model goes on to write the next turn.",
            advice("give the server that text as a stop string"),
            severity="warning",
        )
    written = set(_MARKER.findall(template))
    pairs = zip(tokens, types, strict=False)
    if ordinary := [token for token, kind in pairs if token in written and kind == _ORDINARY]:
        yield TOKENIZER.found(
            f"The chat template writes {quoted(ordinary)}, stored as ordinary and not as control "
            "tokens. llama.cpp cuts those into pieces in a prompt, and prints them in an answer.",
            advice("list them as special in the source's tokenizer_config.json, and convert again"),
            severity="warning",
        )
