"""vLLM's and llama.cpp's load errors that come from the files. verify decides among the causes."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckptdiff.core.findings import Finding
from ckptdiff.core.names import WRAPPERS, as_argument, command_line, shell_word
from ckptdiff.diagnosis import Rule, advice
from ckptdiff.explainer.errors.other_release import NEWER
from ckptdiff.explainer.question import Question

REFUSED = Rule(
    "server-refused",
    "error",
    "vLLM, llama.cpp, its converter or a loader of LoRAs refused the model's files.",
    "The wording, and the tensor that it names, give the likely cause. If verify then finds "
    "nothing, the files suit transformers, and the server's release is too old or too new.",
    "Run the command that the finding gives.",
)

_NAME = r"[\w.-]{1,300}"
_STRAY = (
    rf"There is no module or parameter named .({_NAME}). in|Can not map tensor .({_NAME})."
    rf"|params_dict ?\[name\].{{0,400}}?KeyError: .({_NAME})."
)
# What a name that the loader has no place for gives away. The first that matches is taken.
_STRAYS = (
    (
        r"lora_|base_layer|^base_model|modules_to_save",
        "The weights still have PEFT's names: the adapter was saved in place of a merged model",
    ),
    (
        "|".join([*(rf"\b{name}\b" for name in WRAPPERS), r"^module\b|_fsdp_|_flat_param"]),
        "The names carry the prefix of a wrapper, such as torch.compile, DDP or FSDP",
    ),
    (
        r"absmax|quant_(map|state)|SCB|weight_format|q(weight|zeros)|g_idx|scale|weight_(packed|shape)",
        "The weights are quantized, and the loader was not told so or does not take that format",
    ),
    (r"^(v_head|score|classifier|pretrained_model)\b", "It was saved with another task's head"),
    (r"^lm_head", "A head is stored, though the config ties it to the embedding"),
    (r"^(embed_tokens|layers|norm)\b", "It was saved from the bare model, without prefix and head"),
    ("", "A tensor is stored under a name that this loader does not know"),
)
_VOCABULARY = "The embedding's rows, the config's vocab_size and the tokenizer do not agree"
_SHAPE = "A tensor has another shape than the config implies"
_UNSUPPORTED = "(?:are|is) not supported"
_LOST = "Tensors that the model needs are not in the files"
# The wording, the cause, and whether the file at fault is a GGUF.
_KINDS = (
    (r"Following weights were not initialized from checkpoint: .{0,160}", _LOST, False),
    (r"loaded_weight\.shape\[\w+\] == self\.org_vocab_size", _VOCABULARY, False),
    (r"Vocab size mismatch|max\(tokenizer\.vocab\.values\(\)\) < vocab_size", _VOCABULARY, False),
    (
        r"(?:param|self)(?:_data|\.data)?\.(?:shape|size\(\)) == loaded_weight\.(?:shape|size\(\))"
        r"|Attempted to load weight \(.{1,80}?into parameter"
        r"|loaded_weight\.narrow.{0,400}?exceeds dimension size",
        f"{_SHAPE}, or is packed or empty",
        False,
    ),
    (
        r"lora key not loaded|Found missing adapter keys|Loading adapter weights .{0,80}?led to",
        "The adapter's names are not those that the loader looks for: it was saved with training's "
        "prefix or adapter name, or made on another class",
        False,
    ),
    (
        r"Missing or incomplete model files",
        "A shard that the index lists is not in the folder, or lacks tensors",
        False,
    ),
    (r"Cannot find any model weights with", "The folder has no weights of a whole model", False),
    (
        r"While loading.{1,400}?expected target modules in|is unsupported LoRA weight"
        r"|only supports modules_to_save being|in parse_fine_tuned_lora_name",
        "The adapter holds more than LoRA factors for layers that the server adapts, such as a "
        "whole embedding or head; merge it with repair --merge-adapter",
        False,
    ),
    (
        rf"Model (?:architectures \[)?.?\w+(?<!LMHead)Model.?\]? {_UNSUPPORTED}",
        "architectures names a class that the server does not have. If the model is meant to "
        "generate text, it was likely saved from AutoModel, without its head",
        False,
    ),
    (
        rf"Model (?:architectures \[)?.?\w+.?\]? {_UNSUPPORTED}",
        "architectures names a class that this release of the server does not have",
        False,
    ),
    (r"tensor .(?:token_embd|output)\.weight. has wrong shape[^'\"]{0,70}", _VOCABULARY, True),
    (rf"tensor .{_NAME}. has wrong shape", _SHAPE, True),
    (rf"key not found in model: {_NAME}", "The GGUF lacks a setting that llama.cpp needs", True),
    (
        r"invalid n_rot: \d+, expected \d+",
        "The GGUF's rope width is not its head size, as when the config's head_dim was not "
        "converted",
        True,
    ),
    (r"failed to load GGUF split", "One file of a split GGUF is absent or damaged", True),
    (rf"missing tensor .{_NAME}.|_tensor\w*: tensor .{_NAME}. not found", _LOST, True),
    (
        r"wrong number of tensors; expected \d+, got \d+",
        "The GGUF has tensors that llama.cpp does not know: it is newer than that build, or the "
        "source had extra ones",
        True,
    ),
    (
        r"data is not within the file bounds|failed to read (?:magic|key-value|tensor (?:info"
        r"|data))",
        "The GGUF is cut off: its conversion, copy or download was interrupted",
        True,
    ),
    (
        r"invalid magic (?:characters|number)|invalid file magic",
        "The file is no GGUF, such as a Git LFS pointer",
        True,
    ),
    (
        r"cannot find tokenizer (?:merges|vocab) in model file|error loading model vocabulary",
        "The GGUF's tokenizer is incomplete, or newer than that build",
        True,
    ),
)
_FROM_16_BITS = (
    "merge the adapter into the 16-bit base with ckptdiff repair ADAPTER --against BASE "
    "--merge-adapter -o OUT, and convert that"
)
# Sound files that the program does not take: the wording, the cause, and what to do.
_NOT_TAKEN = (
    (
        r"Quant method is not yet supported: .bitsandbytes|Can not map tensor .{0,300}?(?:SCB"
        r"|weight_format|absmax|quant_(?:map|state))",
        "The model is quantized by bitsandbytes, which the GGUF converter does not read. A merge "
        "into a base that was loaded in 4 or 8 bits is saved so",
        _FROM_16_BITS,
    ),
    (
        r"Quant method is not yet supported",
        "The model is quantized in a format that the GGUF converter does not read",
        "convert the 16-bit model instead",
    ),
    (
        r"BPE pre-tokenizer was not recognized",
        "The converter knows a tokenizer by how it tokenizes one sample text, and does not know "
        "this one: it is new, or training changed it",
        "upgrade llama.cpp; ckptdiff compare MODEL BASE shows whether the tokenizer changed",
    ),
    (
        r"illegal split file idx",
        "llama.cpp was given a later file of a split GGUF",
        "give it the file that ends in -00001-of-...",
    ),
    (
        r"unsupported model architecture: .clip|CLIP cannot be used as main model",
        "That file is a vision model's projector, and no model by itself",
        "give the language model's GGUF as -m, and this one as --mmproj",
    ),
    (
        r"does not yet support DoRA|Adapter bias is not supported",
        "vLLM serves only plain LoRA, and the adapter has DoRA's magnitudes or trained biases",
        "serve the merged model, from ckptdiff repair ADAPTER --merge-adapter -o OUT",
    ),
)
_UNKNOWN_TO_IT = (
    r"has invalid ggml type \d+|unknown (?:model architecture|pre-tokenizer type): .[\w.-]{1,60}."
)
_OF_LLAMA_CPP = r"llama[_ ]|gguf|ggml|file magic"
_GGUF = r"""(?:from |['"])([^'"\n ]{1,400}\.gguf)"""
_FOLDER = r"""\bmodel=['"]([^'"\n]{1,400})['"]|convert[\w-]*\.py +([^\s-]\S{0,400})"""


def explain(question: Question) -> Iterator[Finding]:
    if match := question.last(_UNKNOWN_TO_IT):
        question.observed.append(f'The error says: "{match[0]}".')
        yield NEWER.found(
            "The GGUF uses a type, an architecture or a pre-tokenizer that this build of llama.cpp "
            "does not know. The file is probably intact.",
            advice("upgrade llama.cpp, or the program that has it built in, such as Ollama"),
            from_wording=True,
        ).finding
        return
    for wording, cause, step in _NOT_TAKEN:
        if match := question.last(wording):
            question.observed.append(f'The error says: "{match[0][:160]}".')
            yield REFUSED.found(f"{cause}.", advice(step), from_wording=True).finding
            return
    if stray := question.last(_STRAY):
        name = next(filter(None, stray.groups()))
        cause = next(said for wording, said in _STRAYS if re.search(wording, name))
        yield _found(question, f"no place for {name}", f"{cause} ({name})", False)
        return
    for wording, cause, in_gguf in _KINDS:
        if (match := question.last(wording)) and (not in_gguf or question.last(_OF_LLAMA_CPP)):
            yield _found(question, f'"{match[0][:160]}"', cause, in_gguf)
            return


def _found(question: Question, said: str, cause: str, in_gguf: bool) -> Finding:
    question.observed.append(f"The error says: {said}.")
    question.without_files("The cause was inferred from the error text; the files were not opened.")
    places = re.findall(_GGUF, question.text) if in_gguf else re.findall(_FOLDER, question.text)
    place = "".join(places[-1]) if places else "FILE.gguf" if in_gguf else "MODEL"
    if question.checkpoint:
        place = question.checkpoint.location
    elif question.reference and not (in_gguf or places):
        place = question.reference.name
    command = command_line("verify", as_argument(place))
    if in_gguf:
        source = shell_word(question.reference.name) if question.reference else "MODEL"
        command += f" --source {source} shows whether the conversion or the model it came from"
    remedy = (
        f"{command} is at fault"
        if in_gguf
        else f"{command} confirms the cause, and says what fixes it"
    )
    return REFUSED.found(f"{cause}.", advice(remedy), from_wording=True).finding
