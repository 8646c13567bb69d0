"""The config, the tokenizer and the other side files."""
