"""Compare the attacks of `detect`, at the verifier paper's settings, with peer libraries."""

from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from attacks.base import BaseAttack
from attacks.core.images import get_image_size, resize, to_float, to_uint8
from bench.config.schema import SpeedConfig
from bench.jobs.detect.plan import build_with_paper_settings
from bench.models.classifier import Classifier
from bench.pipeline.timing import measure_seconds
from bench.reporting.text import format_table
from bench.speed.timing import (
    Implementation,
    choose_precisions,
    find_best_batch_size,
    format_speedup,
    import_peer,
    list_batch_sizes,
    make_batched,
    predict_classes,
    read_images,
    time_implementations,
)

WARM_UP_IMAGE_COUNT = 2  # The peers' DeepFool takes seconds per image.


class _ResizingModel(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(resize(pixels, self.model.input_size or get_image_size(pixels)))


def compare_white_box_attack(name: str, config: SpeedConfig, classifier: Classifier) -> str:
    """Return a table of the time, successes and L2 distance of attack `name` on `classifier`."""
    model = _ResizingModel(classifier).eval()
    images = to_float(to_uint8(read_images(config, None, config.limit))).to(classifier.mean.device)
    labels, variants = predict_classes(model, images), {}
    for title, precision in choose_precisions(classifier, images.device).items():
        settings = {"precision": precision, "input_size": classifier.input_size}
        attack = build_with_paper_settings([name], settings)
        surrogate = attack.prepare(classifier, images)
        if precision == "auto":
            title += f" ({surrogate.precision})"
        variants[title] = partial(_run_attack, attack, classifier)
    implementations = _build_peer_attacks(name, attack, model, images, labels) | variants
    timings, outputs = time_implementations(
        implementations, images, labels, config.rounds, WARM_UP_IMAGE_COUNT
    )

    outputs = {
        title: output if title in variants else (output, to_uint8(output))
        for title, output in outputs.items()
    }
    success_masks = {
        title: predict_classes(model, unrounded) != labels
        for title, (unrounded, _) in outputs.items()
    }
    # Distances use common images: failing on the hard ones would lower an implementation's median.
    common_mask = torch.stack(list(success_masks.values())).all(0)

    def format_median_distance(adversarial: Tensor, mask: Tensor) -> str:
        distances = (adversarial - images)[mask].flatten(1).norm(dim=1).tolist()
        return f"{median(distances):.4f}" if distances else "n/a"

    rows = [["", "ms per image", "speed-up [range]", "success", "L2", "8-bit success", "L2"]]
    for title, (unrounded, quantized) in outputs.items():
        quantized_mask = predict_classes(model, to_float(quantized)) != labels
        rows.append(
            [
                title,
                f"{1000 * median(timings[title]) / len(images):.1f}",
                format_speedup(next(iter(timings.values())), timings[title]),
                str(int(success_masks[title].sum())),
                format_median_distance(unrounded, common_mask),
                str(int(quantized_mask.sum())),
                format_median_distance(to_float(quantized), common_mask & quantized_mask),
            ]
        )
    return f"{name}. L2 is the median over the images on which all succeed.\n{format_table(rows)}"


def _run_attack(
    attack: BaseAttack, model: Classifier, images: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the adversarial images before rounding, and as uint8."""
    result = attack.run(model, images, labels)
    return result.unrounded, attack.quantise(result.adversarial, images)


def _build_peer_attacks(
    name: str, attack: Any, model: nn.Module, images: Tensor, labels: Tensor
) -> dict[str, Implementation]:
    """Return by title the installed peers' versions of `attack`, each at its best batch size."""
    peers = {}
    if torchattacks := import_peer("torchattacks"):
        batch_size = find_best_batch_size(torchattacks.PGD(model, steps=2), images, labels)
        factories = {
            "fgsm": lambda: torchattacks.FGSM(model, attack.eps),
            "pgd": lambda: torchattacks.PGD(
                model, attack.eps, attack.effective_step_size, attack.steps
            ),
            "cw": lambda: torchattacks.CW(model, attack.c, attack.kappa, attack.steps, attack.lr),
            "deepfool": lambda: torchattacks.DeepFool(model, attack.steps, attack.overshoot),
        }
        peers[f"torchattacks, batch {batch_size}"] = make_batched(factories[name](), batch_size)
    if name == "deepfool" and (foolbox := import_peer("foolbox")):
        deepfool = foolbox.attacks.L2DeepFoolAttack(steps=attack.steps, overshoot=attack.overshoot)
        run_deepfool = partial(deepfool.run, foolbox.PyTorchModel(model, (0, 1), images.device))

        # A batch runs until its slowest image succeeds, so each size is timed on all images.
        def time_batch_size(size: int) -> float:
            return measure_seconds(partial(make_batched(run_deepfool, size), images, labels))[0]

        batch_size = min(list_batch_sizes(len(images)), key=time_batch_size)
        peers[f"foolbox, batch {batch_size}"] = make_batched(run_deepfool, batch_size)
    return peers
