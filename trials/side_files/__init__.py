"""Accidents to the small files, judged by real tokenizers, processors, pipelines and generate."""
