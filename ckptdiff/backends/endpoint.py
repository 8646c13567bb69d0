"""An OpenAI-compatible server. It asks only the URL that it is given, and follows no redirect."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import urllib3

from ckptdiff.backends.outputs import Prompt, Reply, Token
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import CkptdiffError, Unreachable, one_line
from ckptdiff.core.names import listing
from ckptdiff.core.secrets import remember_secrets
from ckptdiff.storage.retry import rate_limit, retrying

KEY = "CKPTDIFF_API_KEY"
CONNECT_SECONDS, REPLY_SECONDS, MOST_BYTES = 10.0, 120.0, 16 << 20
_NEW_TOKENS, _TOP = 24, 20
_GREEDY = {"temperature": 0, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "seed": 0}
_OWNERS = {"llamacpp": "llama.cpp", "vllm": "vLLM"}
_LEAST_LOGPROB = -1e3  # servers write minus infinity as a large number, or as null


_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


class _NoSuchRoute(Unreachable):
    pass


class _Refusal(Exception):
    def __init__(self, status: int, headers: Mapping[str, str], text: str) -> None:
        self.status, self.headers, self.text = status, headers, text


@dataclass(frozen=True)
class Served:
    model: str
    program: str | None  # if it is one that is known
    bits: float | None  # for each weight, if it says
    precision: str | None


class Endpoint:
    """Whatever goes wrong with a request raises CkptdiffError, and is no verdict."""

    def __init__(self, url: str, key: str | None) -> None:
        try:
            parts = urllib3.util.parse_url(url.strip())
        except urllib3.exceptions.LocationParseError:
            parts = None
        if not parts or parts.scheme not in ("http", "https") or not parts.host:
            raise CkptdiffError("--server takes a URL such as http://localhost:8000")
        if parts.auth or parts.query:
            raise CkptdiffError(f"--server takes no password or query in its URL; set {KEY}")
        self.url, self.requests, self._key = url, 0, (key or "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise CkptdiffError(f"{KEY} has characters that no key has")
        remember_secrets({"api_key": self._key})
        given = parts._replace(fragment=None).url.rstrip("/")
        given = re.sub(r"/((chat/)?completions|models)$", "", given)
        self._api = given if re.search(r"/v\d\w*(/|$)", given) else f"{given}/v1"
        self._root = self._api.removesuffix("/v1")
        self._tops: tuple[int, ...] = (_TOP, 5)
        self._pool = urllib3.PoolManager(retries=False)

    def close(self) -> None:
        self._pool.clear()

    def is_ready(self) -> bool:
        try:
            return bool(self._bytes(f"{self._root}/health", None))
        except (_Refusal, urllib3.exceptions.HTTPError):
            return False

    def own(self, path: str, body: Config | None = None) -> Config:
        """A route of the program's own. Empty if this release or a proxy lacks it."""
        return self._ask(self._root + path, body, optional=True)

    def _ask(self, url: str, body: Config | None, optional: bool = False) -> Config:
        def may_pass(error: Exception) -> bool:
            return isinstance(error, _Refusal) and error.status in (429, 503)

        try:
            data = retrying(lambda: self._bytes(url, body), may_pass)
            if not isinstance(content := json.loads(data), dict):
                raise ValueError
            return content
        except _Refusal as refusal:
            if optional and refusal.status != 429:
                return {}
            failure = _NoSuchRoute if refusal.status in (404, 405) else Unreachable
            raise failure(self._said(f"{url} {_in_words(refusal)}")) from None
        except (ValueError, RecursionError):
            if optional:
                return {}
            kind = (
                "a web page"
                if data.lstrip().startswith(b"<")
                else "something that is no JSON object"
            )
            raise Unreachable(f"{url} answers with {kind}; is that the API's address?") from None
        except urllib3.exceptions.NewConnectionError as error:
            why = getattr(error.__cause__, "strerror", None) or one_line(error)
            raise Unreachable(f"cannot connect to {self.url}: {why}") from None
        except (urllib3.exceptions.TimeoutError, TimeoutError):
            raise Unreachable(f"{url} did not answer within {REPLY_SECONDS:g} s") from None
        except urllib3.exceptions.HTTPError as error:
            raise Unreachable(self._said(f"cannot ask {url}: {one_line(error)}")) from None

    def _said(self, text: str) -> str:
        """A server may quote the key that it refuses."""
        for spelling in (json.dumps(self._key)[1:-1], self._key) if self._key else ():
            text = text.replace(spelling, "***")
        return text

    def _bytes(self, url: str, body: Config | None) -> bytes:
        self.requests += 1
        deadline, data = time.monotonic() + REPLY_SECONDS, bytearray()
        with self._pool.request(
            "GET" if body is None else "POST",
            url,
            json=body,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=REPLY_SECONDS),
            redirect=False,
            preload_content=False,
        ) as response:
            while piece := response.read1(1 << 16):
                data += piece
                if len(data) > MOST_BYTES:
                    raise Unreachable(
                        f"the reply of {url} is beyond the limit of {MOST_BYTES:,} bytes"
                    )
                if time.monotonic() > deadline:
                    raise TimeoutError
            if response.status != 200:
                text = self._said(data.decode(errors="replace"))
                raise _Refusal(response.status, response.headers, text)
        return bytes(data)

    def served(self, name: str | None) -> Served:
        try:
            listed = self._ask(f"{self._api}/models", None).get("data")
        except _NoSuchRoute:
            if name is None:
                raise
            return Served(name, None, None, None)
        entries = [e for e in listed if isinstance(e, dict)] if isinstance(listed, list) else []
        models = {str(entry.get("id")): entry for entry in entries}
        chosen = next((n for n in (name, f"{name}:latest") if name and n in models), None)
        if not chosen and (name or len(models) != 1):
            problem = f"has no model named {name}" if name else f"serves {len(models):,} models"
            choices = f"; choose with --server-model among {listing(list(models), 12)}"
            raise CkptdiffError(f"{self.url} {problem}{choices if models else ''}")
        chosen = chosen or next(iter(models))
        program, meta = _OWNERS.get(str(models[chosen].get("owned_by"))), models[chosen].get("meta")
        size, weights = (
            meta.get(k) if isinstance(meta, dict) else None for k in ("size", "n_params")
        )
        if type(size) is int and type(weights) is int and 0 < weights < 2**53 and 0 < size < 2**53:
            bits = 8 * size / weights
            return Served(chosen, program, bits, f"{round(bits, 1):g} bits")
        about = {} if program else self.own("/api/show", {"model": chosen})
        if isinstance(details := about.get("details"), dict):
            mean = _bits_of(about.get("tensors"))
            return Served(
                chosen,
                "Ollama",
                mean,
                str(details.get("quantization_level"))[:20] if mean else None,
            )
        return Served(chosen, program, None, None)

    def reply(self, served: Served, prompt: Prompt, **more: object) -> Reply:
        body: Config = {"model": served.model, "max_tokens": _NEW_TOKENS, **_GREEDY, **more}
        body |= {"messages": prompt.chat} if prompt.chat else {"prompt": prompt.text}
        if served.program == "vLLM":
            body |= {"return_tokens_as_token_ids": True, "return_token_ids": True}
        url, content = f"{self._api}/{'chat/' if prompt.chat else ''}completions", Config()
        # Some refuse so many logprobs, or any. The other checks then remain.
        while self._tops and not content:
            top = self._tops[0]
            asked = {"logprobs": True, "top_logprobs": top} if prompt.chat else {"logprobs": top}
            content = self._ask(url, body | asked, optional=True)
            self._tops = self._tops if content else self._tops[1:]
        try:
            return _parsed(prompt, content or self._ask(url, body))
        except _MALFORMED:
            raise Unreachable(f"{url} does not answer as OpenAI's API does") from None

    def with_its_prompt(self, served: Served, reply: Reply) -> Reply:
        """As text or as ids, where the program has a route for that."""
        asked = {"model": served.model, "messages": reply.prompt.chat}
        if served.program == "llama.cpp":
            text = (
                self.own("/apply-template", asked).get("prompt")
                if reply.prompt.chat
                else reply.prompt.text
            )
            if not isinstance(text, str):
                return reply
            ids = _as_ids(
                self.own("/tokenize", {"content": text, "add_special": True}).get("tokens")
            )
            # The count is of the request itself, so ids of another length are not its prompt.
            fits = ids and reply.prompt_tokens in (None, len(ids))
            return replace(reply, rendered=text, prompt_ids=ids if fits else None)
        if served.program == "Ollama" and reply.prompt.chat:
            only = {"_debug_render_only": True, "stream": False, "options": {"num_predict": 1}}
            shown = self.own("/api/chat", asked | only).get("_debug_info")
            if isinstance(shown, dict) and isinstance(text := shown.get("rendered_template"), str):
                reply = replace(reply, rendered=text)
                return reply if reply.chosen else self._unparsed(served, reply)
        return reply

    def _unparsed(self, served: Served, reply: Reply) -> Reply:
        """Ollama's answer to its own prompt, with the tokens that it takes out of a chat's."""
        options = {"temperature": 0, "num_predict": _NEW_TOKENS}
        body = {"model": served.model, "prompt": reply.rendered, "raw": True, "stream": False}
        raw = self.own(
            "/api/generate", body | {"logprobs": True, "top_logprobs": _TOP, "options": options}
        )
        with suppress(*_MALFORMED):
            chosen, tops = tokens_of(raw["logprobs"])
            return replace(reply, text=str(raw["response"])[:4096], chosen=chosen, tops=tops)
        return reply


def _bits_of(tensors: Any) -> float | None:
    """From Ollama's list of them, as a name such as Q4_K_M stands for a mix."""
    from ckptdiff.containers.gguf import BITS_BY_TYPE  # it takes a while to import

    try:
        counts = [
            (math.prod(map(float, each["shape"])), BITS_BY_TYPE[each["type"]]) for each in tensors
        ]
        mean = sum(count * bits for count, bits in counts) / sum(count for count, _ in counts)
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return None
    return mean if 1 <= mean <= 64 else None


def _in_words(refusal: _Refusal) -> str:
    if refusal.status == 429:
        return rate_limit(refusal)
    if refusal.status in (401, 403):
        return f"refuses the request (HTTP {refusal.status}); give its key in {KEY}"
    if 300 <= refusal.status < 400:
        place = str(refusal.headers.get("Location"))[:200]
        return f"redirects to {place}, and ckptdiff asks only the URL that it is given"
    said = "a web page" if refusal.text.lstrip().startswith("<") else " ".join(refusal.text.split())
    return f"answers with HTTP {refusal.status}: {said[:300]}"


def _as_ids(value: object) -> list[int] | None:
    return value if isinstance(value, list) and all(type(n) is int for n in value) else None


def token_of(entry: Config) -> Token:
    text, logprob = str(entry["token"]), entry["logprob"]
    named = re.fullmatch(r"token_id:(\d{1,9})", text)
    number = int(named[1]) if named else entry.get("id")
    is_finite = logprob is not None and math.isfinite(float(logprob))
    logprob = min(max(float(logprob), _LEAST_LOGPROB), 0.0) if is_finite else _LEAST_LOGPROB
    return Token(text, logprob, number if type(number) is int else None)


def tokens_of(entries: list[Config]) -> tuple[list[Token], list[list[Token]]]:
    entries = entries[: 4 * _NEW_TOKENS]
    tops = [list(map(token_of, (each.get("top_logprobs") or [])[:_TOP])) for each in entries]
    return list(map(token_of, entries)), tops


def _parsed(prompt: Prompt, content: Config) -> Reply:
    choice = content["choices"][0]
    message = choice["message"] if prompt.chat else {"content": choice["text"]}
    logprobs = choice.get("logprobs") or {}
    entries = logprobs.get("content") or []
    if logprobs.get("tokens"):  # the older form, for completions
        columns = (logprobs[name] for name in ("tokens", "token_logprobs", "top_logprobs"))
        entries = [
            {
                "token": token,
                "logprob": logprob,
                "top_logprobs": [{"token": t, "logprob": p} for t, p in top.items()],
            }
            for token, logprob, top in zip(*columns, strict=True)
        ]
    usage, finish = content.get("usage") or {}, choice.get("finish_reason")
    counted, written = usage.get("prompt_tokens"), usage.get("completion_tokens")
    # A parser of thinking takes its markers out, and what remains is not what the model wrote.
    thinks = message.get("reasoning") or message.get("reasoning_content")
    if thinks and not (type(written) is int and len(entries) >= written):
        entries, message = [], {}
    return Reply(
        prompt,
        str(message.get("content") or "")[:4096],
        finish if isinstance(finish, str) else None,
        *tokens_of(entries),
        prompt_tokens=counted if type(counted) is int and counted > 0 else None,
        prompt_ids=_as_ids(content.get("prompt_token_ids") or choice.get("prompt_token_ids")),
    )
