"""The rules that several checks report, so that no check imports another."""

import re

from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.findings import Fix
from ckptdiff.core.names import listing
from ckptdiff.diagnosis.case import Case
from ckptdiff.diagnosis.rule import Diagnosis, Rule, advice

UNCHECKED = Rule(
    "shapes-unchecked",
    "warning",
    "Names and shapes could not be checked against a model.",
    "There is no config, or the model needs remote code, a package that is not installed or a "
    "newer transformers. The checks of files and values still run.",
    "Give a config with `--against`, or install what the message names.",
)

UNCONFIRMED = Rule(
    "repair-unconfirmed",
    "warning",
    "A fix was made, but the files cannot show that it was all that was needed.",
    "Above all, a config that contradicted the weights may be another model's, and wrong in "
    "fields that change no shape as well.",
    "Repair with `--against` the model that it was trained from, or compare the configs yourself.",
)


COMPETING = Rule(
    "competing-weights",
    "error",
    "The folder holds two sets of weights, and the one that loads may not be the one you mean.",
    "from_pretrained takes model.safetensors, then its index, then pytorch_model.bin, then that "
    "one's index. Saving shards into a folder leaves an older model.safetensors in place, and the "
    "old file wins. Two formats with different values are a warning, and stop a repair until one "
    "is chosen; equal copies are not reported.",
    "If the set that loads is unusable and the other is provably the same or a later save, repair "
    "keeps that. Otherwise dates prove nothing, so you choose with `--weights FILE`; shards that "
    "no index lists go by their first file.",
)


MISSING = Rule(
    "tensor-missing",
    "error",
    "The model needs a tensor that is not stored.",
    "from_pretrained initialises it at random and only warns. It is a warning if inference does "
    "not use the piece (a pooler, a masking embedding), or if a base model was published under a "
    "pre-training class whose head it never stored.",
    "None: filling it from the base model would hide lost training.",
    loses_values=True,
)


UNGATHERED = Rule(
    "ungathered-save",
    "error",
    "The weights were saved without being gathered from the ranks.",
    "Under ZeRO-3 a plain state_dict() has tensors of shape [0]; under FSDP it may have flat "
    "slices, or one rank's rows. `ignore_mismatched_sizes=True` would make a random model of it.",
    "repair takes the weights from the ZeRO or FSDP partitions in the same folder, once a "
    "trained tensor that survives, or Trainer's step, shows them to be of the same save; without "
    "that, `--part partitions` takes them. With no partitions, verify names a sound "
    "checkpoint of the run. Holes are never filled from the base model.",
    loses_values=True,
)


QUANTIZATION = Rule(
    "quantization-mismatch",
    "error",
    "The config's quantization section contradicts the tensors.",
    "Either side may be packed while the other is not; scales are missing or renamed; or they "
    "disagree on the method, the bits, the group size, the zero points or the `ignore` list. "
    "Packed layers are recognised from their names and shapes, and checked in their unpacked "
    "shapes.",
    "repair removes the section if the weights were truly dequantized, and corrects the bits or "
    "the group size. It never reshapes packed data or drops a scale.",
)


SOURCE_DIFFERS = Rule(
    "source-differs",
    "error",
    "With `--source`: tensors differ from the source's by more than the formats' rounding "
    "explains.",
    "The finding says what happened to them: permuted, transposed, scaled, offset, moved, lost, or "
    "wrong in a few rows. Quantized matrices are checked against their format's error row by row.",
    "None: ckptdiff neither converts nor quantizes. Run that step again.",
)


SOURCE_SETTINGS = Rule(
    "source-settings-differ",
    "error",
    "With `--source`: a setting or a token is not the source's.",
    "Config fields that change no shape are compared, with the labels and the token behind each "
    "id; for a GGUF, its metadata. Another context length, chat template or list of end ids is a "
    "warning, and so is any setting in which a GGUF differs from the `--against` model.",
    "Export it again. A config field can be set with `repair --set FIELD=VALUE`.",
)


TOKENIZER_INVALID = Rule(
    "tokenizer-invalid",
    "warning",
    "The tokenizer's files are refused by its library, or lack the vocabulary or the end token.",
    "A file was edited by hand, or written by a newer release than the installed one; or only "
    "tokenizer_config.json was copied. It is an error if AutoTokenizer raises.",
    "Upgrade transformers and tokenizers, or copy the files again from where they were saved.",
)


FOREIGN_TOKENIZER = Rule(
    "tokenizer-mismatch",
    "error",
    "The tokenizer is another model's, or an older one that lacks added tokens.",
    "Ids stand for other tokens than in MODEL, tokens are absent that have rows, or generation "
    "ends on an id that has no token, or a CTC model has another blank. "
    "Spare rows that do not look like padding are a warning. "
    "Renamed reserved tokens, and a new vocabulary whose rows moved with it, are not reported.",
    "repair takes MODEL's tokenizer if the embedding has its size, and that one only adds tokens, "
    "or the embedding is unchanged, or `--run` shows that the model works with it.",
)


START_DOUBLED = Rule(
    "start-token-doubled",
    "warning",
    "A chat starts with two start tokens.",
    "The template writes it twice; or it writes one, and unlike MODEL's the tokenizer now adds "
    "another. Models that are published with both, such as Llama 3, are not reported.",
    "None. Tokenize rendered chats with `add_special_tokens=False`, as apply_chat_template does.",
)


VERSION = Rule(
    "version-dependent",
    "note",
    "The checkpoint loads differently on transformers 4 and 5.",
    "A verdict holds for the release of transformers that the report names. Experts stored as one "
    "3-D tensor are unknown to most 4.x models; `rope_parameters` is ignored by them, so they use "
    "their default base; their tokenizers stop at 5's class name and list of tokens; and either "
    "release may rebuild the other's tokenizer differently than tokenizer.json says. Where that "
    "release is the one that goes wrong, it is an error.",
    "`repair --python` rewrites the config and the tokenizer's for that interpreter, and has both "
    "releases read them again. For fused experts, save with `save_pretrained`.",
)


CONFIG_DIFFERS = Rule(
    "config-differs",
    "warning",
    "A config field that changes no shape has another value than in MODEL.",
    "Such as `rope_theta`, the activation or BERT's head count. The model loads without a warning, "
    "and computes something else unless it was trained that way. If the config also contradicts "
    "the weights, it is probably another model's: that is an error, and the run's other "
    "checkpoints are asked before MODEL.",
    "None by default. Say which value is right with `--set FIELD=VALUE`.",
    may_be_trained_so=True,
)


PARTS_MISMATCH = Rule(
    "parts-mismatch",
    "error",
    "A pipeline's parts, or a sentence-transformers model's modules, do not fit together.",
    "Such as a text encoder of another width than the UNet attends to, or a dense layer made for "
    "another pooling. Each part loads, and the first call raises.",
    "None. Take the parts from the same save.",
)


UNEXPORTED = Rule(
    "adapter-unexported",
    "note",
    "A sound adapter is not yet in the form that PEFT's save_pretrained writes.",
    "It comes from a state dict of training: its names have the adapter's own name in them, a "
    "frozen tied head is stored with it, or its config is being written with the alpha you gave.",
    "repair writes it as an adapter folder.",
)
CONSTANT = Rule(
    "constant-weights",
    "error",
    "A weight matrix is all zeros, or all one value.",
    "It was never filled, or was overwritten. Vectors, buffers, small tables and matrices that the "
    "model's own initialiser makes constant are not reported. Without a config to confirm that, it "
    "is a warning. So are a batch norm's statistics that have counted batches, and are at their "
    "start.",
    "None. If the layer was zeroed on purpose, pass `--ignore constant-weights`.",
    loses_values=True,
)
NON_FINITE = Rule(
    "non-finite",
    "error",
    "Weights hold NaN or infinity.",
    "Training diverged, or a cast to float16 overflowed. The finding gives the first positions in "
    "each tensor, and for an embedding the tokens and whether they are in use. Infinities in masks "
    "and other buffers are not reported, and values in tensors that are never loaded are a "
    "warning.",
    "None: zeros in their place would give a model that runs and is wrong. verify names the newest "
    "sound checkpoint of the same run.",
    loses_values=True,
)
PARTIAL = Rule(
    "resume-loses-state",
    "warning",
    "A resume would run, and silently lose something.",
    "Without the optimizer or the scheduler, Trainer starts both from scratch; without the RNG "
    "file the randomness differs. And Trainer resumes with load_state_dict, which skips tensors "
    "that are stored under names that only from_pretrained translates. `save_only_model` is not "
    "reported. Outside Trainer it is a scheduler, or the rest of a sharded save, with no "
    "optimizer; or an optimizer without its scheduler.",
    "None. For names, build the model with from_pretrained on the checkpoint itself before "
    "resuming.",
)
IN_TRAINING_MODE = Rule(
    "left-in-training-mode",
    "warning",
    "A model is run with its dropout or batch norm in training mode.",
    "A model that is built and then loaded with load_state_dict stays in training mode; only "
    "from_pretrained calls eval(). `watch` reports it for a model that is run and never trained, "
    "and `run=True` for a model in memory.",
    "Call `model.eval()`.",
)

OFTEN_TIED = re.compile(
    r"(lm_head|embed_tokens|wte|word_embeddings|shared|tok(en)?_emb\w*|predictions\.decoder)\.weight$"
)
TIED_OR_LOST = "if the model ties the two, load it with strict=False; if not, use another copy"


def export_again(case: Case) -> Fix:
    if exporter := case.checkpoint.format.exporter:
        return advice(f"convert it again with {exporter}")
    return advice(f"{'quantize' if case.quantization else 'export'} the model again")


def in_training_mode(checkpoint: Checkpoint) -> list[Diagnosis]:
    """ckptdiff runs a model in eval mode, so its verdict would hide this."""
    message = (
        f"{checkpoint.location} is in training mode, so its results vary from call to call, "
        f"through {listing(checkpoint.random_layers, 2)}. It was run here in eval mode."
    )
    remedy = advice("call model.eval() before you use it")
    return [IN_TRAINING_MODE.found(message, remedy)] if checkpoint.random_layers else []
