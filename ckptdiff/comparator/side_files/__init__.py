"""Settings, tokenizers, chat templates and processors: what they mean, and how two differ."""
