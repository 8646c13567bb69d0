"""The one rule that both the checks of models and those of adapters report."""

from ckptdiff.diagnosis.rule import Rule

UNCHECKED = Rule(
    "shapes-unchecked",
    "warning",
    "Names and shapes could not be held against a model.",
    "There is no config, or the model needs remote code, a package that is not installed or a "
    "newer transformers. The checks of files and values still run.",
    "Give a config with `--against`, or install what the message names.",
)
