"""The batched engine: operator counts, shapes, per-row views, shared copies and compilation."""

import hashlib
import random
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn

import attacks
from attacks.core import chunks
from attacks.core.images import compute_image_ids
from attacks.surrogates import surrogate
from attacks.surrogates.cache import SurrogateCache
from bench.speed.operators import TrivialModel, count_operators
from tests.attacks.recipes import build_small, select_targets
from tests.attacks.small_transformers import CNN_RECIPES
from tests.helpers import Net, batch, seeded


@pytest.mark.parametrize(
    ("name", "layer"), [*((name, None) for name in CNN_RECIPES), ("mi-fgsm", "feature")]
)
def test_attack_operator_count_does_not_exceed_gradient_count(name, layer):
    """The count includes the setup of a call, and a small model."""
    images, labels = batch(256, (4, 4), torch.float32)
    attack = build_small(name, steps=2, chunk_size=256, svd_layer=layer)
    model = seeded(Net, 3) if name == "sgm" else TrivialModel()
    run = partial(attack.run, model, images, labels % 3, targets=select_targets(name, labels, 3))
    attack.prepare(model, images)
    assert 0 < count_operators(run) <= len(images) * attack.gradients


@dataclass(frozen=True)
class Recorder(attacks.View):
    copies: int = 2
    draws = None

    def draw(self, like, slot):
        self.draws.append((slot.copy, slot.label, slot.stream.scalars().random()))

    def apply(self, images, draws):
        return images


def test_per_row_view_draws_from_stream_of_release_0_6(monkeypatch):
    monkeypatch.setattr(Recorder, "draws", [])
    images, labels = batch(2)
    attack = attacks.build(["scale", Recorder], scale={"copies": 2}, steps=1, seed=7, chunk_size=3)
    attack(seeded(Net), images, labels)

    def compute_draw(text):
        digest = hashlib.blake2b(text.encode(), digest_size=7).digest()
        return random.Random(int.from_bytes(digest)).random()

    assert Recorder.draws == [
        (copy, label, compute_draw(f"7/{image_id}/0/Scale/{scale}/Recorder/{copy}"))
        for label, image_id in enumerate(compute_image_ids(images))
        for scale in (0, 1)
        for copy in (0, 1)
    ]


@dataclass(frozen=True)
class Wrapper(attacks.View):
    copies: int = 8
    wrapped = attacks.Diverse(rate=1.5)

    def output_size(self, size, slot):
        return self.wrapped.output_size(size, slot)

    def draw(self, like, slot):
        return self.wrapped.draw(like, slot)

    def apply(self, images, draws):
        return self.wrapped.apply(images, draws)


def record_shapes(model):
    shapes = []
    model.stem.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    return shapes


def test_per_row_view_can_wrap_built_in_view_that_changes_size():
    model, attack = seeded(Net), attacks.build([Wrapper], steps=1)
    shapes = record_shapes(model)
    attack(model, *batch())
    shapes.clear()
    attack(model, *batch())
    assert [shape[2] for shape in shapes] == [14, 21]
    assert sum(shape[0] for shape in shapes) == 3 * 8


def test_batched_view_rejects_per_row_override():
    with pytest.raises(TypeError, match=r"Mine\.draw would not be called"):
        type("Mine", (attacks.Scale,), {"draw": lambda *_: 1})


@pytest.fixture
def get_graph_count(monkeypatch):
    """Compile with Dynamo alone, which checks `fullgraph` without a C++ compiler."""
    graphs = []

    def run_graph(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=run_graph))
    return graphs.__len__


def test_padded_chunks_have_few_shapes_and_change_no_result(monkeypatch):
    monkeypatch.setattr(
        "attacks.algorithms.gradients.CompiledGradient",
        lambda score, *_: lambda x, y, _: attacks.engine.differentiate_score(score, x, y),
    )
    model, (images, labels), results = seeded(Net).double(), batch(64, (8, 8)), {}
    shapes = record_shapes(model)
    for is_padded in (False, True):
        attack = attacks.build("ti-dim", steps=20, chunk_size=64, compile=is_padded)
        attack(model, images[:4], labels[:4])
        shapes.clear()
        results[is_padded] = attack.run(model, images, labels), {shape[0] for shape in shapes}
    assert results[True][0].adversarial.equal(results[False][0].adversarial)
    assert results[True][0].gradients == 20
    assert results[True][1] <= {24, 32, 40, 48}
    assert len(results[False][1]) > 8


@pytest.mark.parametrize(
    ("name", "layer"), [("spill", "block"), ("fia", None), ("fda-pd", None), ("sgm", None)]
)
def test_chunk_gradient_compiles_as_one_graph_and_matches_eager(name, layer, get_graph_count):
    model, (images, labels) = seeded(Net).double(), batch(4)
    model.stem = nn.Sequential(model.stem, nn.ReLU(inplace=True))
    eager, compiled = (
        attacks.build(name, steps=2, svd_layer=layer, chunk_size=2, compile=value)
        for value in (False, True)
    )
    for rows in (slice(0, 2), slice(2, 4)):
        arguments = model, images[rows], labels[rows]
        torch.testing.assert_close(compiled(*arguments), eager(*arguments))
    assert get_graph_count() == 1


class Branching(Net):
    def forward(self, x):
        return super().forward(x if x.mean() > 0 else -x)


class Noisy(Net):
    def forward(self, x):
        return super().forward(x + torch.rand_like(x))


@pytest.mark.parametrize(("cls", "message"), [(Branching, "branch"), (Noisy, "randomized")])
def test_compile_rejects_model_that_one_graph_cannot_represent(cls, message):
    with pytest.raises(ValueError, match=message):
        attacks.build("fgsm", compile=True)(seeded(cls), *batch())


def test_shared_cache_optimizes_once_per_layer_and_changes_no_result(monkeypatch):
    model, (images, labels), cache = seeded(Net), batch(), SurrogateCache()
    model.stem = nn.Sequential(model.stem, nn.ReLU())
    names = "spill", "soften", "ti-dim", "pgd"
    grid = [(name, layer) for name in names for layer in (None, "block")]
    build = partial(attacks.build, steps=2)
    expected = [build(name, svd_layer=layer)(model, images, labels) for name, layer in grid]
    calls, optimize = [], surrogate.optimize_model
    monkeypatch.setattr(
        surrogate, "optimize_model", lambda *args, **kw: calls.append(1) or optimize(*args, **kw)
    )
    for (name, layer), adversarial in zip(grid, expected, strict=True):
        attack = build(name, svd_layer=layer)
        attack.use_cache(cache)
        assert attack(model, images, labels).equal(adversarial)
    assert len(calls) == 2 + 2  # Only spill rewrites the model, and so needs its own copies.


@pytest.mark.parametrize(("free_gigabytes", "expected"), [(78, 256), (10, 64), (0, 1)])
def test_default_chunk_size_follows_free_gpu_memory(free_gigabytes, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gigabytes * 2**30, 0))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    device = torch.device("cuda")
    assert chunks.get_default_chunk_size(device, True, (299, 299)) == expected
    assert chunks.get_max_chunk_size(device, True, (299, 299)) == 256
