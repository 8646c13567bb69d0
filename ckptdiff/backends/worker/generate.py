"""Short greedy answers, and how near a model comes to ending them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ckptdiff.backends.answers import Midway, Unavailable
from ckptdiff.backends.outputs import Answered, Chatting, Prompt, RunRequest
from ckptdiff.backends.worker import channel
from ckptdiff.backends.worker.build import by_last_name
from ckptdiff.backends.worker.lazy import values_of
from ckptdiff.backends.worker.runner import bare, load
from ckptdiff.backends.worker.samples import POSITIONS, tokenizer_of
from ckptdiff.backends.worker.small_copy import accepts
from ckptdiff.backends.worker.templates import render
from ckptdiff.core.errors import one_line

_NEW_TOKENS, _MOST_TOKENS = 48, 512


@dataclass(frozen=True)
class _Encoded:
    prompt: list[int]
    answer: list[int]  # that the data gives, up to and with its end token; else empty


class _Watcher:
    """A logits processor that notes the probability of ending, at each step and for each row."""

    def __init__(self, ends: list[int]) -> None:
        self.ends = ends
        self.chances: list[torch.Tensor] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        channel.tell(Midway("new pass"))
        self.chances.append(values_of(scores).softmax(-1)[:, self.ends].sum(-1).cpu())
        return scores


def answer(side: RunRequest, prompts: list[Prompt], chatting: Chatting) -> list[Answered]:
    tokenizer, model = tokenizer_of(side), load(side)
    if tokenizer is None or not bare(model).can_generate() or model.main_input_name != "input_ids":
        raise Unavailable("it answers no text prompt" if tokenizer else "it has no tokenizer")
    fields = by_last_name(bare(model))
    ends = ends_of(tokenizer, chatting, fields.get("vocab_size") or len(tokenizer))
    limit = min(
        [_MOST_TOKENS, *(n for n in map(fields.get, POSITIONS) if type(n) is int and n > 8)]
    )
    new = min(_NEW_TOKENS, limit // 2)
    try:
        rows = [_encoded(tokenizer, prompt, chatting.template, ends) for prompt in prompts]
        found = _generated(model, [row.prompt[-(limit - new) :] for row in rows], ends, new)
        given = [_scored(model, row, limit) for row in rows]
    except (Unavailable, MemoryError, EOFError):
        raise
    except Exception as error:
        raise Unavailable(f"generating fails: {one_line(error, 200)}") from error
    return [
        Answered(tokenizer.decode(ids), ended, nearest, *scores)
        for (ids, ended, nearest), scores in zip(found, given, strict=True)
    ]


def ends_of(tokenizer: Any, chatting: Chatting, size: int) -> list[int]:
    own = [tokenizer.eos_token_id] if chatting.ends_as_tokenizer or not chatting.ends else []
    return [n for n in dict.fromkeys([*chatting.ends, *own]) if n is not None and 0 <= n < size]


def prompt_text(
    tokenizer: Any, prompt: Prompt, template: str | None, **variables: object
) -> tuple[str, bool]:
    """Also whether a template wrote it, and so has put in the special tokens."""
    if prompt.chat and (tokenizer.chat_template if template is None else template):
        return render(
            tokenizer, prompt.chat, template, add_generation_prompt=True, **variables
        ), True
    return prompt.shown, False


def _encoded(tokenizer: Any, prompt: Prompt, template: str | None, ends: list[int]) -> _Encoded:
    text, templated = prompt_text(tokenizer, prompt, template)
    whole = text + (prompt.answer or "")
    if templated:
        said = {"role": "assistant", "content": prompt.answer}
        whole = render(tokenizer, [*prompt.chat, said], template) if prompt.answer else text
    start, full = (
        tokenizer(t, add_special_tokens=not templated)["input_ids"] for t in (text, whole)
    )
    if len(start) > 1 and start[-1] in ends and not templated:  # it ends every text by itself
        start = start[:-1]
    if not start:
        raise Unavailable("its tokenizer makes nothing of the prompt")
    rest = full[len(start) :] if prompt.answer else []
    rest += ends[:1] if rest and prompt.is_ended and not templated else []
    end = next((place for place, number in enumerate(rest) if number in ends), -1)
    return _Encoded(full[: len(start)] if end > 0 else start, rest[: end + 1] if end > 0 else [])


def _generated(
    model: Any, rows: list[list[int]], ends: list[int], new: int
) -> list[tuple[list[int], bool, float]]:
    """For each row: its answer, whether that ended, and the highest probability of an end in it."""
    width, device = max(map(len, rows)), next(model.parameters()).device
    ids = torch.tensor([[row[0]] * (width - len(row)) + row for row in rows], device=device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
    start = getattr(model.config, "decoder_start_token_id", None)
    settings = transformers.GenerationConfig(
        max_new_tokens=new, eos_token_id=ends or None, pad_token_id=0, decoder_start_token_id=start
    )
    bare(model).generation_config, watcher = settings, _Watcher(ends)
    output = model.generate(
        input_ids=ids, attention_mask=mask, generation_config=settings, logits_processor=[watcher]
    )
    chances, found = torch.stack(watcher.chances, 1), []
    for row, chance in zip(
        values_of(output)[:, -chances.shape[1] :].tolist(), chances, strict=True
    ):
        end = next((place for place, number in enumerate(row) if number in ends), len(row))
        found.append((row[:end], end < len(row), float(chance[: end + 1].nan_to_num(0).max())))
    return found


def _scored(model: Any, row: _Encoded, limit: int) -> tuple[float | None, float | None]:
    """The median probability of the given answer's tokens, and that of the end after them."""
    if not row.answer or model.config.is_encoder_decoder:
        return None, None
    answer = row.answer[-32:]
    ids = torch.tensor([(row.prompt + row.answer)[-limit:]], device=next(model.parameters()).device)
    kept = {"logits_to_keep": len(answer) + 1} if accepts(bare(model), "logits_to_keep") else {}
    channel.tell(Midway("new pass"))
    logits = values_of(model(input_ids=ids, **kept).logits)[0, -len(answer) - 1 : -1].cpu()
    chances = logits.softmax(-1)[torch.arange(len(logits)), answer[-len(logits) :]].nan_to_num(0)
    return float(chances[:-1].median()), float(chances[-1])
