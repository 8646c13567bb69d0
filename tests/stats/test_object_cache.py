"""Kernels that one process compiled, as the next one finds them."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file


def test_a_kept_kernel_gives_the_same_result_and_a_damaged_one_is_compiled_again():
    values = torch.arange(1 << 22).float()
    save_file({"x": values}, "a.safetensors"), save_file({"x": values * 3}, "b.safetensors")
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": "bytecode"}

    def compared():
        command = [sys.executable, "-m", "ckptdiff", "compare", "a.safetensors", "b.safetensors"]
        done = subprocess.run([*command, "--json"], env=environment, capture_output=True)
        assert done.returncode == 1
        return done.stdout

    first = compared()
    (kernel,) = Path("bytecode").rglob("kernel-*.o")
    whole, written = kernel.read_bytes(), kernel.stat().st_mtime_ns
    assert compared() == first and kernel.stat().st_mtime_ns == written
    kernel.write_bytes(whole[: len(whole) // 2])
    assert compared() == first and kernel.read_bytes() == whole
