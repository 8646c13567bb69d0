"""Accidents to a model folder, judged by what the real libraries then do with it."""
