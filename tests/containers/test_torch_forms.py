"""Tensors that torch.save writes in some other way than as their bytes."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ckptdiff
from fixtures.writers import tiny
from tests.support import cli, finding, problems

pytestmark = pytest.mark.core

WEIGHT = torch.arange(16.0).reshape(4, 4)


def _rebuild_on_another_device(storage, shape):
    return torch.empty(0).set_(storage).reshape(shape)


class OnAnotherDevice:
    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        return _rebuild_on_another_device, (self.tensor.storage(), tuple(self.tensor.shape))


class BuiltByItsClass:
    """As torch 2.4 saves a jagged tensor."""

    def __reduce__(self):
        return torch._tensor._rebuild_from_type_v2, (torch.Tensor, torch.Tensor, (WEIGHT,), {})


FORMS = {
    "meta": lambda: torch.empty(1 << 20, 1 << 20, device="meta"),
    "meta parameter": lambda: torch.nn.Parameter(torch.empty(4, 4, device="meta")),
    "nested": lambda: torch.nested.nested_tensor([WEIGHT, WEIGHT[:2]]),
    "jagged": lambda: torch.nested.nested_tensor([WEIGHT, WEIGHT[:2]], layout=torch.jagged),
    "own constructor": BuiltByItsClass,
    "unknown": lambda: OnAnotherDevice(WEIGHT),
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_no_tensor_is_dropped_in_silence(form, zipped):
    state = {"a.weight": WEIGHT, "b.weight": FORMS[form]()}
    torch.save(state, "in.pt", _use_new_zipfile_serialization=zipped)
    result = ckptdiff.verify("in.pt")
    rule = "tensor-without-values" if "meta" in form else "tensor-unread"
    assert finding(result, rule).tensors == ("b.weight",) and result.ok == ("meta" not in form)
    for output in ("out.safetensors", "out.pt"):
        assert cli("repair", "in.pt", "-o", output)[0] == 1 and not Path(output).exists()
    with pytest.raises(ckptdiff.CkptdiffError, match=r"b\.weight"):
        ckptdiff.compare("in.pt", "in.pt")
    assert ckptdiff.compare("in.pt", "in.pt", exclude="b.*").ok


@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.weight", "lm_head.weight"])
def test_in_a_model_it_is_one_finding(name):
    model = tiny()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained("ckpt")
    state = model.state_dict()
    torch.save({**state, name: state[name].to("meta")}, "ckpt/pytorch_model.bin")
    with pytest.raises(RuntimeError, match="meta"):
        tiny().load_state_dict(torch.load("ckpt/pytorch_model.bin"))
    assert problems(ckptdiff.verify("ckpt")) == ["tensor-without-values"]

    torch.save({**state, name: OnAnotherDevice(state[name])}, "ckpt/pytorch_model.bin")
    result = ckptdiff.verify("ckpt", ignore="pickled-call")
    assert result.ok and problems(result) == ["tensor-unread"]
    assert cli("repair", "ckpt", "-o", "out", "--max-shard-size", "1GB")[0] == 2


def test_one_in_another_part_does_not_hold_up_the_model():
    torch.save({"model": {"a.weight": WEIGHT}, "ema": {"a.weight": WEIGHT.to("meta")}}, "in.pt")
    assert ckptdiff.repair("in.pt", "out.safetensors").not_carried == ["ema"]
    assert not ckptdiff.verify("in.pt", part="ema").ok


def test_the_conj_and_neg_bits_are_honoured():
    values = torch.randn(3, 5, dtype=torch.complex64)
    lazy = {
        "a.conj": values.conj(),
        "a.turned": values.mH,
        "a.imag": values.clone().conj().imag,
        "a.both": torch._neg_view(values.conj()),
        "a.half": torch._neg_view(WEIGHT.bfloat16()),
        "a.int": torch._neg_view(torch.arange(5)),
        "a.plain": values,
    }
    torch.save(lazy, "lazy.pt")
    resolved = {name: t.resolve_conj().resolve_neg() for name, t in lazy.items()}
    assert ckptdiff.compare("lazy.pt", resolved).counts == {"identical": len(lazy)}
    assert not ckptdiff.compare("lazy.pt", {**resolved, "a.conj": values}).ok
    pytest.importorskip("safetensors", "0.7", "older releases cannot hold complex numbers")
    assert ckptdiff.repair("lazy.pt", "out.safetensors").ok
    copy = load_file("out.safetensors")
    assert all(torch.equal(copy[name], tensor) for name, tensor in resolved.items())
