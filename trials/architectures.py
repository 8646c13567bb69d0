"""The tiny models that the workflows train, and their data."""

from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from fixtures.writers import DECODER, SEQ2SEQ, SETTINGS, T5, TINY

VOCABULARY = 100
LABELS = 3
Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Architecture:
    model_class: str
    task: str
    """What follows `AutoModelFor` in the name of the class that loads it."""
    settings: dict[str, Any] = field(default_factory=dict)
    base_class: str | None = None
    """The class of the base model, where training puts a new head on it."""

    @property
    def auto_class(self) -> Any:
        return getattr(transformers, f"AutoModelFor{self.task}")

    @property
    def reads_text(self) -> bool:
        return self.task not in ("ImageClassification", "CTC", "SpeechSeq2Seq")

    def fresh(self, class_name: str | None = None) -> Any:
        model_class = getattr(transformers, class_name or self.model_class)
        return model_class(model_class.config_class(**self.settings))

    def base(self) -> Any:
        """The usual initial values are so small that a lost layer hardly moves the logits."""
        torch.manual_seed(0)
        model = self.fresh(self.base_class)
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter += torch.randn_like(parameter) * 0.15
        return model

    def batch(self, rows: int, seed: int, vocabulary: int = VOCABULARY) -> Batch:
        random = torch.Generator().manual_seed(seed)
        ids = torch.randint(3, vocabulary, (rows, 8), generator=random)
        ids[0, 1] = vocabulary - 1  # an added token, where there are any
        classes = torch.randint(LABELS, (rows, 8), generator=random)
        if self.task == "ImageClassification":
            pixels = torch.randn(rows, 3, 16, 16, generator=random)
            return {"pixel_values": pixels, "labels": classes[:, 0]}
        if self.task == "CTC":
            return {"input_values": torch.randn(rows, 200, generator=random), "labels": ids}
        if self.task == "SpeechSeq2Seq":
            return {"input_features": torch.randn(rows, 4, 32, generator=random), "labels": ids}
        labels = {"SequenceClassification": classes[:, 0], "TokenClassification": classes}
        return {"input_ids": ids, "labels": labels.get(self.task, ids)}


_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER = {**TINY, **_IDS, "num_hidden_layers": 3}
_DECODER = {**DECODER, **_IDS, "num_hidden_layers": 3}
_TIED = {**_DECODER, "tie_word_embeddings": True}
_DEPTHS = {"encoder_layers": 2, "decoder_layers": 3}
_SEQ2SEQ = {**SEQ2SEQ, **_IDS, **_DEPTHS, "decoder_start_token_id": 2}
_LABELLED = {**_ENCODER, "num_labels": LABELS}
_SIZES = {name: _ENCODER[name] for name in TINY if "vocab" not in name and "position" not in name}

ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", "CausalLM", _DECODER),
    "qwen3": Architecture("Qwen3ForCausalLM", "CausalLM", _TIED),
    "gemma2": Architecture("Gemma2ForCausalLM", "CausalLM", {**_TIED, "num_key_value_heads": 1}),
    "mixtral": Architecture("MixtralForCausalLM", "CausalLM", {**_DECODER, "num_local_experts": 4}),
    "neox": Architecture("GPTNeoXForCausalLM", "CausalLM", _ENCODER),
    "gpt2": Architecture("GPT2LMHeadModel", "CausalLM", {**SETTINGS["gpt2"], **_IDS, "n_layer": 3}),
    "bert": Architecture(
        "BertForSequenceClassification", "SequenceClassification", _LABELLED, "BertModel"
    ),
    "roberta": Architecture(
        "RobertaForTokenClassification", "TokenClassification", _LABELLED, "RobertaForMaskedLM"
    ),
    "electra": Architecture("ElectraForMaskedLM", "MaskedLM", {**_ENCODER, "embedding_size": 16}),
    "t5": Architecture("T5ForConditionalGeneration", "Seq2SeqLM", {**T5, "num_layers": 3}),
    "bart": Architecture("BartForConditionalGeneration", "Seq2SeqLM", _SEQ2SEQ),
    "vit": Architecture(
        "ViTForImageClassification",
        "ImageClassification",
        {**_SIZES, "image_size": 16, "patch_size": 8, "num_labels": LABELS},
    ),
    "resnet": Architecture(
        "ResNetForImageClassification",
        "ImageClassification",
        {
            "embedding_size": 8,
            "hidden_sizes": [8, 16],
            "depths": [1, 3],
            "layer_type": "basic",
            "num_labels": LABELS,
        },
    ),
    "whisper": Architecture(
        "WhisperForConditionalGeneration",
        "SpeechSeq2Seq",
        {
            **SETTINGS["whisper"],
            **_DEPTHS,
            "max_source_positions": 16,
            "begin_suppress_tokens": None,
        },
    ),
    "wav2vec2": Architecture(
        "Wav2Vec2ForCTC",
        "CTC",
        {
            **_SIZES,
            "vocab_size": VOCABULARY,
            "conv_dim": [8, 8],
            "conv_kernel": [4, 4],
            "conv_stride": [2, 2],
            "num_conv_pos_embeddings": 4,
            "num_conv_pos_embedding_groups": 2,
            "mask_time_prob": 0.0,
            "layerdrop": 0.0,
        },
    ),
}
