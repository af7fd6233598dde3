"""The invariants of every named attack, with and without SVD fusion."""

import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import attacks
from attacks.core.images import to_float
from tests.attacks.recipes import build_small, select_targets
from tests.attacks.small_transformers import CNN_RECIPES
from tests.helpers import Net, batch, seeded

GRADIENT_COUNTS = {
    "spill": 13,
    "fgsm": 1,
    "s2i-fgsm": 200,
    "s2i-ti-dim": 200,
    "si-ni-fgsm": 50,
    "si-ni-ti-dim": 50,
    "admix-ti-dim": 150,
    "vt-mi-fgsm": 190,  # 210 by definition, minus the last step's 20 unused gradients.
    "vt-ti-dim": 190,
    **dict.fromkeys(["fia", "naa", "fia-pd", "naa-pd"], 40),
    **dict.fromkeys(["bsr", "sia", "sid"], 200),
    "bfa": 70,
    "ops": 70,  # With the sample counts of `build_small`.
    **dict.fromkeys(["pgn", "mef"], 400),
}
RANDOM_NAME_PARTS = (
    "pgd",
    "di",
    "s2i",
    "vt",
    "admix",
    "fia",
    "naa",
    "pd",
    "bsr",
    "sia",
    "pgn",
    "mef",
)
RANDOM_NAME_PARTS += ("spill", "sid", "ops", "s4st")
LOGIT_ATTACKS = [name for name in CNN_RECIPES if not attacks.build(name).feature_layer]
parametrize_attacks = pytest.mark.parametrize(
    ("name", "layer"),
    [(name, None) for name in CNN_RECIPES] + [(name, "block") for name in LOGIT_ATTACKS],
)


class PrescribedGradient(nn.Module):
    """Two classes; the loss of class 0 has a gradient along `direction(x)`."""

    def __init__(self, compute_direction):
        super().__init__()
        self.direction = compute_direction

    def forward(self, x):
        score = ((x - x.detach()) * self.direction(x.detach())).flatten(1).sum(1)
        return torch.stack([torch.zeros_like(score), score], 1)


@parametrize_attacks
def test_attack_increases_loss_within_budget(name, layer):
    model, (images, labels) = seeded(Net).double(), batch()
    targets = select_targets(name, labels)
    steps = 10 if attacks.RECIPES[name].step_size_share else 3
    attack = build_small(name, eps=0.05, steps=steps, svd_layer=layer)
    adversarial = attack(model, images, labels, targets=targets)
    assert 0.04 < (adversarial - images).abs().max() <= 0.05 + 1e-12
    assert 0 <= adversarial.min() <= adversarial.max() <= 1
    sign, classes = (1, labels) if targets is None else (-1, targets)
    before, after = (nn.functional.cross_entropy(model(x), classes) for x in (images, adversarial))
    assert sign * (after - before) > 0 or name not in LOGIT_ATTACKS


@parametrize_attacks
def test_attack_with_zero_eps_returns_input_in_training_mode(name, layer):
    images, labels = batch(dtype=torch.float32)
    attack = build_small(name, eps=0, steps=2, svd_layer=layer)
    targets = select_targets(name, labels)
    assert torch.equal(attack(seeded(Net).train(), images, labels, targets=targets), images)


@parametrize_attacks
def test_attack_is_independent_of_batch_order_and_chunk_size(name, layer):
    model, (images, labels) = seeded(Net).double(), batch()
    partners = attacks.Partners.of(images, labels)
    attack, targets = (
        build_small(name, steps=2, svd_layer=layer),
        select_targets(name, labels.flip(0)),
    )
    batched = attack(model, images.flip(0), labels.flip(0), targets=targets)
    attack = build_small(name, steps=2, svd_layer=layer, chunk_size=7)
    individual = [
        attack(model, image, label, partners, select_targets(name, label))
        for image, label in zip(images.split(1), labels.split(1), strict=True)
    ]
    assert torch.equal(batched.flip(0), torch.cat(individual))


@pytest.mark.parametrize("name", CNN_RECIPES)
def test_seed_affects_only_random_attacks(name):
    model, (images, labels) = seeded(Net).double(), batch()
    state = torch.get_rng_state()
    arguments = model, images, labels, None, select_targets(name, labels)
    first, second = (build_small(name, steps=3, seed=seed)(*arguments) for seed in (0, 1))
    assert torch.equal(first, second) != any(part in name for part in RANDOM_NAME_PARTS)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", LOGIT_ATTACKS)
def test_targeted_attack_on_ensemble_respects_l2_budget(name):
    members = [seeded(Net, seed=seed).double() for seed in (0, 1)]
    model, (images, labels) = attacks.Ensemble(members), batch()
    targets, is_patchwise = (labels + 1) % 5, "patchwise" in attacks.RECIPES[name].parts
    settings = {"norm": "l2", "eps": 0.5, "steps": 2, "svd_layer": "block"}
    if is_patchwise:
        with pytest.raises(ValueError, match="L2 has none"):
            attacks.build(name, **settings)
        settings |= {"norm": "linf", "eps": 0.02}
    parts = [] if attacks.build(name).targeted else ["targeted"]
    adversarial = build_small(name, *parts, **settings)(model, images, labels, None, targets)
    assert (adversarial - images).flatten(1).norm(dim=1).max() <= 0.5 + 1e-9
    before, after = (nn.functional.cross_entropy(model(x), targets) for x in (images, adversarial))
    assert after < before


@pytest.mark.parametrize("name", LOGIT_ATTACKS)
def test_svd_fusion_changes_no_draw(name):
    model, (images, labels) = seeded(Net).double(), batch()
    arguments = model, images, labels, None, select_targets(name, labels)
    plain = build_small(name, steps=2)(*arguments)
    unweighted = build_small(name, steps=2, svd_layer="block", svd_beta=1)(*arguments)
    assert torch.equal(plain, unweighted)


@pytest.mark.parametrize("name", CNN_RECIPES)
def test_attack_matches_gradient_count_and_chunk_size(name):
    model, (images, labels) = seeded(Net), batch(2, dtype=torch.float32)
    chunk_sizes = []

    def record_chunk_size(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda grad: chunk_sizes.append(len(grad)))

    # A feature attack's passes either end at its layer or start there.
    for layer in [model.head] if name in LOGIT_ATTACKS else [model.head, model.stem]:
        layer.register_forward_hook(record_chunk_size)
    attack = build_small(name, chunk_size=9)
    attack.prepare(model, images)
    chunk_sizes.clear()  # The probe has one backward pass.
    expected = GRADIENT_COUNTS.get(name, 10)
    result = attack.run(model, images, labels, targets=select_targets(name, labels))
    assert result.gradients == attack.gradients == expected
    # BFA's 30 loss gradients pass through both layers.
    assert sum(chunk_sizes) == 2 * (expected + 30 * (name == "bfa"))
    assert max(chunk_sizes) <= 9


@pytest.mark.parametrize(("decay", "expected_steps"), [(1, [2, 0]), (0, [0, 0])])
def test_momentum_matches_closed_form(decay, expected_steps):
    def compute_direction(x):
        return torch.where(x == 0.5, torch.tensor([3.0, 1.0]), torch.tensor([-1.0, -3.0]))

    images = torch.full((1, 1, 1, 2), 0.5)
    attack = attacks.build("mi-fgsm", eps=0.25, steps=2, momentum={"decay": decay})
    delta = attack(PrescribedGradient(compute_direction), images, torch.tensor([0])) - images
    assert (delta.flatten() / 0.125).tolist() == expected_steps


def test_momentum_normalizes_gradient_per_image():
    def compute_direction(x):
        return torch.sin(40 * x) * torch.where(x.mean((1, 2, 3), keepdim=True) > 0.5, 1000, 1)

    images = batch(2)[0] / 2 + torch.tensor([0, 0.5]).view(2, 1, 1, 1)
    labels, attack, model = (
        torch.tensor([0, 0]),
        attacks.build("mi-fgsm"),
        PrescribedGradient(compute_direction),
    )
    individual = torch.cat([attack(model, image[None], labels[:1]) for image in images])
    assert torch.equal(attack(model, images, labels), individual)


@pytest.mark.parametrize("invalid_value", [0, math.nan, math.inf])
@pytest.mark.parametrize("name", ["mi-fgsm", "vt-ti-dim", "pi-ti-di-fgsm"])
def test_invalid_gradient_is_reported_and_isolated(name, invalid_value):
    def compute_direction(x):
        return torch.where(x.amax((1, 2, 3), keepdim=True) < 0.4, invalid_value, torch.sin(40 * x))

    images, labels = batch(2)[0], torch.tensor([0, 0])
    images[0] *= 0.2
    attack, model = attacks.build(name, steps=3), PrescribedGradient(compute_direction)
    assert attack.run(model, images, labels).dead.tolist() == [True, False]
    with pytest.warns(attacks.DeadGradientWarning, match="1 of 2"):
        adversarial = attack(model, images, labels)
    assert torch.equal(adversarial[0], images[0])
    assert torch.equal(adversarial[1:], attack(model, images[1:], labels[1:]))


def test_fgsm_reaches_optimum_of_confident_linear_model():
    model = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 14 * 14, 2)))
    model[1].bias.data = torch.tensor([40.0, 0])  # Its softmax rounds to exactly 1.
    images = batch(dtype=torch.float32)[0]
    optimum = (model[1].weight[1] - model[1].weight[0]).sign().view(3, 14, 14)
    adversarial = attacks.build("fgsm", eps=0.1, step_size=0.01)(
        model, images, torch.tensor([0, 0, 0])
    )
    torch.testing.assert_close(adversarial, (images + 0.1 * optimum).clamp(0, 1))


@pytest.mark.parametrize(("eps", "max_change"), [(16 / 255, 16), (0.03, 7)])
@pytest.mark.parametrize("sign", [-1, 1])
def test_linf_quantise_keeps_shifted_ramp_within_budget(eps, max_change, sign):
    ramp = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16)
    stored = attacks.Linf(eps).quantise((to_float(ramp) + sign * eps).clamp(0, 1), to_float(ramp))
    assert torch.equal(stored.int(), (ramp.int() + sign * max_change).clamp(0, 255))


@given(st.floats(0, 0.999), st.integers(0, 1000))
def test_linf_quantise_stays_within_budget(eps, seed):
    clean, other = (batch(dtype=torch.float32, seed=s)[0] for s in (seed, seed + 1))
    budget = attacks.Linf(eps)
    stored = budget.quantise(budget.project(other, clean), clean)
    assert (stored.int() - (clean * 255).round()).abs().max() <= eps * 255 + 1e-6


@pytest.mark.parametrize(
    ("low", "high", "message"),
    [(-2.1, 2.6, r"-2\.1 to 2\.6.*normalize"), (0, 255, "0 to 255.*Divide"), (0, math.nan, "NaN")],
)
def test_attack_rejects_pixels_out_of_range(low, high, message):
    images, labels = batch()
    images[0, 0, 0, :2] = torch.tensor([low, high])
    with pytest.raises(ValueError, match=message):
        attacks.build("fgsm")(seeded(Net), images, labels)


def test_attack_accepts_rounding_error_below_zero():
    images, labels = batch(dtype=torch.float32)
    images[0, 0, 0, 0] = -3e-8
    assert attacks.build("fgsm")(seeded(Net), images, labels).min() == 0


def test_attack_rejects_labels_outside_model_classes():
    with pytest.raises(ValueError, match=r"3 to 5.*0 to 4"):
        attacks.build("fgsm")(seeded(Net), batch()[0], torch.tensor([3, 4, 5]))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("mi-fsgm", {}, "Did you mean mi-fgsm"),
        ("mi-fgsm", {"eps": 16}, "did you mean 16/255"),
        ("mi-fgsm", {"eps": math.nan}, "eps must be a number"),
        ("mi-fgsm", {"stpes": 3}, "Did you mean steps"),
        ("mi-fgsm", {"steps": 0}, "steps must be"),
        ("mi-fgsm", {"decay": 0.5}, "momentum={'decay': 0.5}"),
        ("mi-fgsm", {"smooth": {"size": 3}}, "parts are momentum, sign"),
        ("ti-dim", {"smooth": {"size": 4}}, "odd"),
        ("ti-dim", {"smooth": {"width": 3}}, "size"),
        ("mi-fgsm", {"svd_beta": 0.3}, "need svd_layer"),
        ("mi-fgsm", {"svd_layer": "auto", "svd_beta": 2}, "from 0 to 1"),
        (["mi-fgsm", "patchwise"], {}, "more than one"),
        ("fia", {"svd_layer": "auto"}, "reads no logits"),
        (["naa", "targeted"], {}, "cannot be targeted"),
        ("mi-fgsm", {"norm": "l1"}, "linf or l2"),
    ],
)
def test_build_rejects_invalid_settings(name, settings, message):
    with pytest.raises(ValueError, match=message):
        attacks.build(name, **settings)


def test_attack_from_classes_equals_recipe():
    rule = attacks.Sign(attacks.Momentum(attacks.Smooth(attacks.Gradient())))
    assert attacks.Attack(rule, (attacks.Diverse(),)) == attacks.build("TI-DIM")
    assert attacks.build(["spectrum", "ti-dim"]) == attacks.build("s2i-ti-dim")


def test_attack_is_picklable_after_use():
    attack, model = attacks.build("ti-dim", svd_layer="block"), seeded(Net)
    adversarial = attack(model, *batch())
    assert torch.equal(pickle.loads(pickle.dumps(attack))(model, *batch()), adversarial)
