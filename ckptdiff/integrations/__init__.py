"""ckptdiff inside a training run or a test suite."""
