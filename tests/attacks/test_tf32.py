"""fp32 crafting does not use a GPU's TF32 default."""

import torch

import attacks
from tests.helpers import Net, batch, seeded


def test_attack_disables_tf32_in_both_passes(monkeypatch):
    backends, precisions = (torch.backends.cudnn.conv, torch.backends.cuda.matmul), set()
    for backend in backends:
        monkeypatch.setattr(backend, "fp32_precision", "tf32")

    def record_precisions(direction):
        precisions.update((direction, backend.fp32_precision) for backend in backends)

    model = seeded(Net)
    model.down.register_forward_hook(lambda *_: record_precisions("forward"))
    model.down.register_full_backward_hook(lambda *_: record_precisions("backward"))
    attacks.build("fgsm", precision="fp32")(model, *batch(dtype=torch.float32))
    assert precisions == {("forward", "ieee"), ("backward", "ieee")}
    assert all(backend.fp32_precision == "tf32" for backend in backends)
