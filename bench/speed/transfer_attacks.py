"""Compare a transfer attack, with and without SVD fusion, with torchattacks."""

from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import attacks
from bench.config.schema import SpeedConfig
from bench.models.classifier import Classifier
from bench.pipeline.timing import measure_seconds
from bench.reporting.text import format_table
from bench.speed.overhead import (
    count_operators_per_gradient,
    time_decomposition,
    time_without_model,
)
from bench.speed.timing import (
    Implementation,
    choose_precisions,
    find_best_batch_size,
    format_median_and_range,
    format_speedup,
    import_peer,
    make_batched,
    predict_classes,
    read_images,
    time_implementations,
)

DIM_SETTINGS = {"resize_rate": 1.15, "diversity_prob": 0.5}
# The equivalent class of torchattacks, with the settings of the SVD paper.
PEER_ATTACKS: dict[str, tuple[str, dict[str, Any]]] = {
    "mi-fgsm": ("MIFGSM", {}),
    "di-fgsm": ("DIFGSM", DIM_SETTINGS),
    "ti-dim": ("TIFGSM", DIM_SETTINGS | {"decay": 1.0, "len_kernel": 7}),
    "si-ni-fgsm": ("SINIFGSM", {"m": 5}),
    "vt-mi-fgsm": ("VMIFGSM", {"N": 20}),
}


def compare_transfer_attack(name: str, config: SpeedConfig, model: Classifier) -> str:
    """Return a table of the time per gradient of the attack `name` on `model`."""
    images = read_images(config, model.input_size, config.limit).to(model.mean.device)
    labels, eps = predict_classes(model, images), config.eps_value
    build_attack = partial(attacks.build, name, eps=eps, steps=config.steps)
    variants = {
        title: build_attack(precision=precision)
        for title, precision in choose_precisions(model, images.device).items()
    }
    *_, default_title = variants
    if config.compile:
        variants = {"spillover, compiled": build_attack(compile=True), **variants}
    svd_attack = build_attack(svd_layer=model.layers.get("svd", "auto"))
    variants[f"{default_title}, SVD"] = svd_attack
    implementations: dict[str, Implementation] = {}
    if torchattacks := import_peer("torchattacks"):
        batch_size = find_best_batch_size(torchattacks.FGSM(model), images, labels)
        peer_attack = _build_peer_attack(torchattacks, name, svd_attack, model, eps)
        title = f"torchattacks {peer_attack.attack}, batch {batch_size}"
        implementations[title] = make_batched(peer_attack, batch_size)
    # Admix needs images of another class, which the predicted labels may lack.
    partners = attacks.Partners([-1, -2], lambda index: images[-index])
    setup_seconds = {}
    for title, attack in variants.items():
        duration, surrogate = measure_seconds(partial(attack.prepare, model, images))
        if "default" in title:
            title += f" ({surrogate.precision})"
        setup_seconds[title] = duration
        implementations[title] = partial(attack, model, partners=partners)

    timings, outputs = time_implementations(
        implementations, images, labels, config.rounds, warm_up_count=len(images)
    )
    rows = [["", "ms per gradient", "speed-up [range]", "white-box success", "setup"]]
    for title, seconds in timings.items():
        success_count = int((predict_classes(model, outputs[title]) != labels).sum())
        rows.append(
            [
                title,
                f"{1000 * median(seconds) / len(images) / svd_attack.gradients:.1f}",
                format_speedup(next(iter(timings.values())), seconds),
                f"{success_count} of {len(images)}",
                f"{setup_seconds[title]:.1f} s" if title in setup_seconds else "-",
            ]
        )
    *_, plain_seconds, svd_seconds = timings.values()
    overheads = [svd / plain - 1 for plain, svd in zip(plain_seconds, svd_seconds, strict=True)]
    plain_attack = replace(svd_attack, svd=None)
    non_model_seconds = time_without_model(plain_attack, images, partners)
    operator_count = count_operators_per_gradient(plain_attack, partners)
    decomposition_seconds = time_decomposition(svd_attack, model, images)
    lines = [
        f"{name}, {len(images)} images, {config.steps} steps",
        format_table(rows),
        f"SVD adds {format_median_and_range(overheads, '{:.1%}')}; the decomposition is "
        f"{decomposition_seconds / median(svd_seconds):.1%} of a step.",
        f"Input transformations and updates are {non_model_seconds / median(plain_seconds):.1%}, "
        f"and {operator_count:.2f} operators per gradient in full chunks.",
    ]
    if name not in PEER_ATTACKS:
        lines.append(
            "torchattacks lacks this attack, and runs a simpler one for as many gradients."
        )
    return "\n".join(lines)


def _build_peer_attack(
    torchattacks: Any, name: str, attack: attacks.Attack, model: Classifier, eps: float
) -> Any:
    """Return torchattacks' equivalent of `attack`, or else a cheaper one with as many gradients."""
    if name in PEER_ATTACKS:
        steps = attack.steps
    else:
        uses_dim = any(isinstance(view, attacks.Diverse) for view in attack.views)
        name, steps = "di-fgsm" if uses_dim else "mi-fgsm", attack.gradients
    class_name, settings = PEER_ATTACKS[name]
    return getattr(torchattacks, class_name)(model, eps, eps / steps, steps, **settings)
