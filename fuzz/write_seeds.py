"""Small files from the real writers, for the fuzzer to start from: python -m fuzz.write_seeds"""

import argparse
import zipfile

import gguf
import torch
from safetensors.torch import save_file

from fuzz.targets import SEEDS

torch.manual_seed(0)
SEEDS.mkdir(exist_ok=True)
state = {"a.weight": torch.randn(2, 3), "a.lora_A.weight": torch.randn(2, 2).half()}
save_file(state, SEEDS / "safetensors.bin", {"format": "pt"})

writer = gguf.GGUFWriter(SEEDS / "gguf.bin", "llama")
writer.add_block_count(1)
writer.add_head_count(2)
writer.add_rope_freq_base(1e4)
writer.add_token_list(["<unk>", "<s>"])
writer.add_eos_token_id(1)
writer.add_chat_template("{{ messages }}")
writer.add_tensor("blk.0.attn_norm.weight", torch.ones(64).numpy())
for name, rows in (("token_embd.weight", 2), ("blk.0.attn_k.weight", 32)):
    kind = gguf.GGMLQuantizationType.Q4_0
    writer.add_tensor(name, gguf.quantize(torch.ones(rows, 64).numpy(), kind), raw_dtype=kind)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()

module = torch.nn.Sequential(torch.nn.Linear(2, 2))
optimizer = torch.optim.Adam(module.parameters())
module(torch.ones(2)).sum().backward()
optimizer.step()
odd = {"view": state["a.weight"].T, "sparse": torch.eye(2).to_sparse()}
odd["quantized"] = torch._make_per_tensor_quantized_tensor(torch.ones(2, dtype=torch.int8), 0.1, 0)
saved = {
    "state": state | odd,
    "module": module,
    "nested": {
        "model": state,
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(step=1),
    },
}
for name, content in saved.items():
    torch.save(content, SEEDS / f"zip-{name}.bin")
    if name != "module":  # that would embed the paths of torch's source files
        torch.save(content, SEEDS / f"legacy-{name}.bin", _use_new_zipfile_serialization=False)

with (
    zipfile.ZipFile(SEEDS / "zip-state.bin") as old,
    zipfile.ZipFile(SEEDS / "zip-deflated.bin", "w", zipfile.ZIP_DEFLATED) as new,
):
    for name in old.namelist():
        new.writestr(name, old.read(name))

try:
    module.load_state_dict({"0.weight": torch.ones(3, 2), "1.bias": torch.ones(1)})
except RuntimeError as error:
    report = "x.{0, 1}.y | MISSING |\nx.{0...11}.z | MISMATCH | size - ckpt: (1, 2) vs model:(3,)"
    (SEEDS / "error.txt").write_text(f"[rank0]: {error}\n{report}\n")
