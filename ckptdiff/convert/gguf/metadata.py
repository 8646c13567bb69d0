"""What a GGUF has in place of a config and a tokenizer."""

from __future__ import annotations

from typing import Any

from ckptdiff.core.checkpoint import Checkpoint

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
ROTARY_ORDER = ("llama", "granite", "granitemoe", "olmo", "smollm3", "arcee")
NORMS_PLUS_ONE = ("gemma", "gemma2", "gemma3")
_UNCHANGED = (
    "qwen2", "qwen3", "qwen2moe", "qwen3moe", "phi2", "phi3", "olmo2", "olmoe", "starcoder2",
    "bert",
)  # fmt: skip
# llama.cpp stops at these, whatever the file says.
_ENDS_BY_NAME = {
    "</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot|>",
    "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>",
    "<|call|>", "<|calls|>", "<|flush|>", "<end_of_utterance>", "<EOT>", "[EOT]", "[EOS]",
}  # fmt: skip


class Metadata(dict[str, Any]):
    @property
    def architecture(self) -> str:
        return str(self.get("general.architecture"))

    @property
    def is_known(self) -> bool:
        """Whether ckptdiff knows what the converter does to this architecture."""
        return self.architecture in (*ROTARY_ORDER, *NORMS_PLUS_ONE, *_UNCHANGED, "gpt2")

    @property
    def tokens(self) -> list[str]:
        tokens = self.get("tokenizer.ggml.tokens")
        return list(map(str, tokens)) if isinstance(tokens, list) else []

    @property
    def adds_start(self) -> bool | None:
        """Whether llama.cpp puts the start token before a text. None if its build decides."""
        kind, cut_by = (self.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
        by_default = kind == "llama" or cut_by == "llama-bpe" or None
        stated = self.get("tokenizer.ggml.add_bos_token")
        return stated if isinstance(stated, bool) else by_default

    @property
    def adds_end(self) -> bool | None:
        """None where the converter may have set it on purpose, unlike the source."""
        is_plain = self.is_known and self.architecture != "bert"
        return self.get("tokenizer.ggml.add_eos_token") is True if is_plain else None

    @property
    def stops(self) -> frozenset[int]:
        """The tokens at which llama.cpp ends an answer."""
        stated = (self.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom"))
        named = (n for n, token in enumerate(self.tokens) if token in _ENDS_BY_NAME)
        return frozenset(n for n in (*stated, *named) if type(n) is int)

    def stated(self, key: str) -> Any:
        """A setting of the model, such as "block_count"."""
        return self.get(f"{self.architecture}.{key}")


def metadata_of(checkpoint: Checkpoint) -> Metadata:
    return Metadata(checkpoint.part().files[0].metadata or {})
