"""The CUDA path, and the parts of its control flow that can be tested on a CPU."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import attacks
from attacks.core.counter_rng import RandomKeys
from tests.attacks.recipes import build_small, select_targets
from tests.attacks.small_transformers import CNN_RECIPES
from tests.helpers import Net, batch, seeded

OPTIMIZED_WIDTH = 128  # Enough parameters to be optimized.
SYNCHRONIZING_CALLS = {"item", "tolist", "cpu", "numpy", "nonzero", "new_tensor", "equal"}
SYNCHRONIZING_CALLS |= {"__bool__", "__int__", "__float__", "__index__"}

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class SynchronizationCounter(TorchFunctionMode):
    """Counts the calls that would synchronize a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self.count += func.__name__ in SYNCHRONIZING_CALLS or (
            func is torch.tensor and "device" in kwargs
        )
        return func(*args, **kwargs)


def count_synchronizations(name, steps, **settings):
    model, (images, labels) = seeded(Net), batch(2, (8, 8), torch.float32)
    attack, targets = build_small(name, steps=steps, **settings), select_targets(name, labels)
    attack(model, images, labels, targets=targets)
    with SynchronizationCounter() as counter:
        attack(model, images, labels, targets=targets)
    return counter.count


@pytest.mark.parametrize("name", CNN_RECIPES)
def test_attack_step_does_not_synchronize_device(name):
    assert 0 < count_synchronizations(name, 2) == count_synchronizations(name, 3)


@pytest.mark.parametrize("top_k", [1, 3])
def test_svd_fusion_does_not_synchronize_device(top_k):
    settings = {"svd_layer": "block", "svd_top_k": top_k}
    counts = [count_synchronizations("mi-fgsm", steps, **settings) for steps in (1, 2)]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("top_k", [1, 3])
def test_low_rank_of_large_matrices_reads_no_value_off_cpu(top_k):
    matrices = torch.empty(4, 768, 289, device="meta", requires_grad=True)  # It has no values.
    (gradient,) = torch.autograd.grad(attacks.low_rank(matrices, top_k).sum(), matrices)
    assert gradient.shape == matrices.shape


@needs_cuda
@pytest.mark.parametrize("name", CNN_RECIPES)
def test_attack_on_cuda_increases_loss_within_budget(name):
    model, (images, labels) = seeded(Net, OPTIMIZED_WIDTH).cuda(), batch(dtype=torch.float32)
    images, labels = images.cuda(), labels.cuda()
    if attacks.build(name).feature_layer:
        adversarial = attacks.build(name, steps=3)(model, images, labels)
    elif (targets := select_targets(name, labels)) is not None:
        adversarial = build_small(name, svd_layer="block")(model, images, labels, targets=targets)
        before, after = (F.cross_entropy(model(x), targets) for x in (images, adversarial))
        assert after < before
    else:
        adversarial = build_small(name, steps=3, svd_layer="block")(model, images, labels)
        assert F.cross_entropy(model(adversarial), labels) > F.cross_entropy(model(images), labels)
    assert 0 < (adversarial - images).abs().max() <= 16 / 255 + 1e-6


@needs_cuda
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_fgsm_on_cuda_matches_cpu(precision):
    model, (images, labels) = seeded(Net, OPTIMIZED_WIDTH), batch(dtype=torch.float32)
    on_cpu = attacks.build("fgsm", precision="fp32")(model, images, labels)
    on_cuda = attacks.build("fgsm", precision=precision)(model.cuda(), images, labels)
    assert ((on_cpu - on_cuda).abs() < 1e-6).float().mean() > 0.95


@needs_cuda
def test_draws_on_cuda_equal_those_on_cpu():
    images = batch(8, (64, 64), torch.float32)[0]
    keys, cuda_keys = (RandomKeys.from_images(x, 0) for x in (images, images.cuda()))
    assert cuda_keys.uniform(images.cuda(), -1, 3).cpu().equal(keys.uniform(images, -1, 3))
    torch.testing.assert_close(cuda_keys.normal(images.cuda(), 1).cpu(), keys.normal(images, 1))


@needs_cuda
@pytest.mark.parametrize("name", CNN_RECIPES)
def test_attack_in_float64_on_cuda_matches_cpu(name):
    model, (images, labels) = seeded(Net).double(), batch()
    layer = None if attacks.build(name).feature_layer else "block"
    attack = build_small(name, steps=2, svd_layer=layer)
    attack = partial(attack, targets=select_targets(name, labels))
    on_cpu, on_cuda = attack(model, images, labels), attack(model.cuda(), images, labels)
    assert ((on_cpu - on_cuda).abs() < 1e-9).double().mean() > 0.99


@needs_cuda
@pytest.mark.parametrize(
    "name", ["spill", "admix-ti-dim", "s2i-ti-dim", "bsr", "sia", "mi-pd", "sid", "ops", "s4st"]
)
def test_attack_step_on_cuda_never_waits_for_device(name):
    model, (images, labels) = seeded(Net, OPTIMIZED_WIDTH).cuda(), batch(dtype=torch.float32)
    counts = []
    for steps in (2, 4):
        attack = build_small(name, steps=steps, svd_layer="block")
        attack = partial(attack, targets=select_targets(name, labels))
        attack(model, images, labels)
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                attack(model, images, labels)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("called a synchronizing" in str(item.message) for item in caught))
    assert 0 < counts[0] == counts[1]


@needs_cuda
def test_compiled_attack_with_cuda_graphs_matches_eager():
    model, (images, labels) = seeded(Net).cuda(), batch(6, dtype=torch.float32)
    settings = {"steps": 4, "svd_layer": "block", "precision": "fp32", "chunk_size": 3}
    eager, compiled = (
        attacks.build("mi-fgsm", compile=value, **settings)(model, images, labels)
        for value in (False, True)
    )
    assert ((eager - compiled).abs() < 1e-6).float().mean() > 0.95
