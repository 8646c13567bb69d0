"""The modules that import torch and transformers. Reach them through `ExpectedModel`."""
