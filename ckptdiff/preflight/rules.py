"""The rules of `verify --data`."""

from ckptdiff.diagnosis import Rule

TOO_LONG = Rule(
    "data-too-long",
    "error",
    "Rows are longer than the model's position table.",
    "The run fails at the first batch that holds one, which may be hours in. For a model without "
    "a table, rows beyond `max_position_embeddings` are a warning. Text is counted as it is, "
    "before any truncation of yours. A sound that the processor would cut is a warning.",
    "Drop or cut the rows.",
)
REGROWS = Rule(
    "data-regrows-table",
    "warning",
    "Rows would make the model regrow a sinusoidal table.",
    "A library that stores the table then writes checkpoints that it cannot load. It is a note if "
    "neither the checkpoint nor the installed transformers stores it.",
    "Drop or cut the rows, or raise the config's limit before training.",
)
TOO_SHORT = Rule(
    "data-too-short",
    "warning",
    "Rows are empty, or so short that a parameter goes unused.",
    "DDP fails on a batch made only of such rows. The length comes from forward and backward "
    "passes on a scaled-down copy of the architecture. A sound or an image may be too small to run "
    "at all, unless its batch is padded.",
    "Drop or pad the rows.",
)
STRAY_IDS = Rule(
    "data-id-out-of-range",
    "error",
    "Rows hold token ids that have no embedding row, or labels beyond the head.",
    "They were made with another tokenizer, or with added tokens. On a GPU this is a device-side "
    "assertion. Labels may be -100.",
    "Tokenize with the model's tokenizer, or grow the embedding.",
)
OUTLIERS = Rule(
    "data-length-outlier",
    "warning",
    "A few rows are so much longer than the rest that they threaten memory.",
    "A batch is padded to its longest row. An outlier has over 64 tokens and exceeds the upper "
    "quartile by a factor of 4, or by the square of the quartiles' ratio if that is more. For "
    "sound it has over 256 frames or 32,000 samples, and for images over 65,536 pixels.",
    "Drop or cut the rows, or choose the batch size for them.",
)
MALFORMED = Rule(
    "data-malformed",
    "error",
    "Rows lack a value, have labels of another length than their ids, or run into each other.",
    "The tokenizer, the collator or the loss fails on the first of them. In CSV and TSV, a cell "
    "that begins with a stray quote silently swallows the rows up to the next quote; that is a "
    "warning where the quotes may be meant.",
    "Drop or correct the rows.",
)
LABEL_ORDER = Rule(
    "data-label-order",
    "warning",
    "The data numbers the model's classes in another order.",
    "`datasets` records the names of a ClassLabel column. If the model was trained on those ids "
    "under its own id2label, every prediction is right and has the wrong name.",
    "Set id2label to the data's order with `--set`, or renumber the data.",
)
WRONG_SHAPE = Rule(
    "data-wrong-shape",
    "error",
    "Rows of sound or images have a shape that the model refuses.",
    "Such as other mel bins or channels, swapped axes, or another size or number of frames where "
    "the model takes only one. Inputs are tried on a scaled-down copy of the model.",
    "Recompute the rows with the model's own processor.",
)
NON_FINITE = Rule(
    "data-non-finite",
    "error",
    "Rows of sound or images hold NaN or infinity.",
    "The loss of their batch is NaN. A missing number counts too, as does one beyond float32.",
    "Drop the rows, or recompute them.",
)
UNCONVERTED = Rule(
    "data-not-converted",
    "warning",
    "Stored sounds have a sampling rate, or images a mode, that the processor does not take.",
    "A processor does not resample, and only some convert images to RGB. It is harmless if the "
    "training script converts them.",
    "Cast the column to `Audio(sampling_rate=...)` or `Image(mode=...)`.",
)
UNALIGNABLE = Rule(
    "data-ctc-too-few-frames",
    "error",
    "Rows have more labels than a CTC model has frames for.",
    "Each label needs a frame, and so does the blank between two equal ones. The loss is inf. With "
    "`ctc_zero_infinity` it is 0 instead, and this is a warning.",
    "Drop the rows.",
)
BLANK_LABEL = Rule(
    "data-ctc-blank-label",
    "error",
    "The labels of a CTC model hold its blank, which is the config's pad_token_id.",
    "Nothing raises, but that label is never learned. The config may have another pad_token_id "
    "than the tokenizer. Blanks at the end are reported only if the installed transformers does "
    "not take them for padding.",
    "Pad labels with -100, or correct pad_token_id.",
)
RULES = (
    LABEL_ORDER,
    MALFORMED,
    TOO_LONG,
    REGROWS,
    TOO_SHORT,
    STRAY_IDS,
    OUTLIERS,
    WRONG_SHAPE,
    NON_FINITE,
    UNCONVERTED,
    UNALIGNABLE,
    BLANK_LABEL,
)
