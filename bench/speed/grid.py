"""Compare the duration of a whole transfer grid with that of its attacks alone."""

from pathlib import Path

import spillover
from attacks.core.images import to_uint8
from bench.config.schema import SpeedConfig
from bench.models.classifier import Classifier
from bench.pipeline.timing import measure_seconds
from bench.speed.timing import read_distinct_images

GRID_ATTACKS = ["mi-fgsm", "ti-dim", "si-ni-fgsm", "spill"]
GRID_IMAGES_PER_LIMIT = 4  # Several batches, so that storing can overlap with computing.


def time_grid(config: SpeedConfig, model: Classifier, directory: Path) -> str:
    """Return the seconds of a grid on `model`, and of its attacks. It is stored in `directory`."""
    images = read_distinct_images(config, model.input_size, GRID_IMAGES_PER_LIMIT * config.limit)
    seconds, result = measure_seconds(
        lambda: spillover.run_transfer(
            data=to_uint8(images),
            sources=[config.model],
            victims=[config.model],
            attacks=GRID_ATTACKS,
            eps=config.eps,
            accelerator=config.accelerator,
            wandb="disabled",
            out=directory / "grid",
        )
    )
    cells = result.results.drop_duplicates(["attack", "svd"])
    attack_seconds = cells["seconds"].sum()
    return (
        f"Grid: {len(cells)} cells of {len(images)} images take {seconds:.1f} s with loading, "
        f"storing and scoring, and their attacks {attack_seconds:.1f} s: "
        f"{seconds / attack_seconds:.2f}x."
    )
