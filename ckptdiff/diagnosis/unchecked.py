"""The rules that say what could not be checked. They belong to no single cause."""

from ckptdiff.diagnosis.rule import Rule

UNCHECKED = Rule(
    "shapes-unchecked",
    "warning",
    "Names and shapes could not be held against a model.",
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
