"""`spillover speed`: compare each feature with its peers, on the same model and images."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from attacks.core.images import get_image_size
from bench.common.errors import ConfigError
from bench.config.schema import SPEED_FEATURES, WHITE_BOX_ATTACKS, SpeedConfig
from bench.models.loading import load_classifier
from bench.models.saving import serialize_classifier
from bench.models.spec import parse_model
from bench.models.timm_loading import create_timm_network, is_timm_id, wrap_timm_model
from bench.pipeline.devices import choose_device
from bench.pipeline.provenance import describe_hardware
from bench.speed.commands import compare_commands
from bench.speed.detectors import time_detectors
from bench.speed.grid import time_grid
from bench.speed.scoring import compare_scoring
from bench.speed.timing import read_images
from bench.speed.training import compare_training, train_with_spillover
from bench.speed.transfer_attacks import compare_transfer_attack
from bench.speed.white_box import compare_white_box_attack
from bench.storage.files import write_atomically


def run(config: SpeedConfig) -> None:
    """Print a table for each benchmark that `config` selects."""
    device = choose_device(config.accelerator)
    title = config.model if config.pretrained else f"{config.model} with random weights"
    print(
        f"{title}. {describe_hardware(device)}.\n"
        f"Medians over {config.rounds} rounds. Each ratio is computed within a round."
    )
    with TemporaryDirectory() as directory:
        if not config.pretrained:
            model_directory = Path(directory, "random")
            _save_untrained_model(config.model, model_directory)  # Subprocesses load it too.
            config = replace(config, model=str(model_directory))
        for section in _run_benchmarks(config, device, Path(directory)):
            print(f"\n{section}", flush=True)


def _run_benchmarks(config: SpeedConfig, device: torch.device, directory: Path) -> Iterator[str]:
    features = set(config.features or (["attacks"] if config.attacks else SPEED_FEATURES))
    train_directory = directory / "trained"
    if features & {"attacks", "scoring", "commands", "grid"}:
        model = load_classifier(parse_model(config.model)).to(device)
        model.validate({model.input_size or get_image_size(read_images(config, None, 1))})
    if "attacks" in features:
        for name in config.attacks or ["mi-fgsm"]:
            if name in WHITE_BOX_ATTACKS:
                yield compare_white_box_attack(name, config, model)
            else:
                yield compare_transfer_attack(name, config, model)
    if "scoring" in features:
        yield compare_scoring(config, model)
    if "training" in features:
        yield compare_training(config, train_directory)
    if "detectors" in features:
        train_with_spillover(config, train_directory)  # Cached if the training benchmark ran.
        yield time_detectors(config, train_directory, device)
    if "commands" in features:
        yield compare_commands(config, model, directory)
    if "grid" in features:
        yield time_grid(config, model, directory)


def _save_untrained_model(name: str, directory: Path) -> None:
    spec = parse_model(name)
    if not is_timm_id(spec.model):
        raise ConfigError(f"pretrained=false needs a timm id, not model={name}.")
    torch.manual_seed(0)
    network = create_timm_network(spec.model)
    for layer in network.modules():
        if isinstance(
            layer, nn.Conv2d
        ):  # With timm's initialization, Inception's logits reach 1e12.
            nn.init.kaiming_normal_(layer.weight)
    for filename, content in serialize_classifier(wrap_timm_model(spec, network, None)).items():
        write_atomically(directory / filename, content)
