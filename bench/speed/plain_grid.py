"""The script that a user of torchattacks would write: attack, save, reload and score.

Its command-line arguments are the parameters of `main`.
"""

import sys
from pathlib import Path

import torch
import torchattacks
from torchvision.io import decode_image
from torchvision.utils import save_image

from bench.models.loading import load_classifier
from bench.models.spec import parse_model


def main(
    model_name: str,
    data_directory: str,
    output_directory: str,
    eps: str,
    steps: str,
    batch_size: str,
    device: str,
) -> None:
    """Run MI-FGSM on the images in `data_directory`, and print the number of successes."""
    model = load_classifier(parse_model(model_name)).to(device)
    attack = torchattacks.MIFGSM(model, float(eps), float(eps) / int(steps), int(steps))
    paths, success_count = sorted(Path(data_directory).iterdir()), 0
    Path(output_directory).mkdir()

    def read_batch(paths: list[Path]) -> torch.Tensor:
        return torch.stack([decode_image(str(path)) for path in paths]).to(device) / 255

    for start in range(0, len(paths), int(batch_size)):
        input_paths = paths[start : start + int(batch_size)]
        output_paths = [Path(output_directory, path.name) for path in input_paths]
        images = read_batch(input_paths)
        labels = model(images).argmax(1)
        for image, path in zip(attack(images, labels), output_paths, strict=True):
            save_image(image, path)
        success_count += int((model(read_batch(output_paths)).argmax(1) != labels).sum())
    print(success_count)


if __name__ == "__main__":
    main(*sys.argv[1:])
