"""PSNR and LPIPS of stored adversarial images against their originals."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from attacks.core.images import to_float
from bench.common.errors import ConfigError
from bench.pipeline.audit import measure_distance
from bench.pipeline.progress import create_progress_bar
from bench.pipeline.transfer_records import AdversarialSet, Distortion
from bench.storage.files import compute_content_key
from bench.storage.store import RunStore
from datamodules.samples import Sample

LPIPS_TABLE = "lpips"
LPIPS_BACKBONE = "vgg16.tv_in1k"  # The torchvision weights that LPIPS was calibrated on.
MIN_LPIPS_SIDE = 16  # VGG-16 halves the image four times before its last compared layer.
MAX_LPIPS_PIXELS = 1024**2  # The activations take about 3 kB per pixel.
LPIPS_BATCH_PIXELS = 250_000


class LpipsMeter:
    """Measures LPIPS (Zhang et al. 2018, version 0.1, VGG-16) on `device`, cached in `store`.

    Raises:
        ConfigError: The size of one of `clean_samples` is unsupported, or the backbone's weights
            are unavailable.
    """

    def __init__(self, clean_samples: list[Sample], store: RunStore, device: torch.device) -> None:
        for sample in clean_samples:
            if min(sample.size) < MIN_LPIPS_SIDE or math.prod(sample.size) > MAX_LPIPS_PIXELS:
                raise ConfigError(
                    f"lpips=true needs images with sides of at least {MIN_LPIPS_SIDE} px and at "
                    f"most {MAX_LPIPS_PIXELS:,} pixels, but {sample.name} is "
                    f"{sample.size[0]}x{sample.size[1]}. Set image_size."
                )
        try:
            self._weights_path = hf_hub_download(f"timm/{LPIPS_BACKBONE}", "model.safetensors")
        except Exception as error:  # The hub client and its HTTP library raise different types.
            reason = str(error).partition("\n")[0]
            raise ConfigError(f"lpips=true cannot load {LPIPS_BACKBONE}: {reason}") from error
        self._store, self._device = store, device

    def measure_pairs(self, clean: Sequence[Sample], adversarial: Sequence[Sample]) -> list[float]:
        """Return the distance of each of `adversarial` from its counterpart in `clean`."""
        pairs = list(zip(clean, adversarial, strict=True))
        keys = [compute_content_key([sample.id for sample in pair]) for pair in pairs]
        table = self._store.get_table(LPIPS_TABLE, LPIPS_BACKBONE)
        missing = {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in table}
        with create_progress_bar("lpips", len(missing), leave=False) as bar:
            for size, group in itertools.groupby(missing, lambda key: missing[key][0].size):
                batch_size = math.ceil(LPIPS_BATCH_PIXELS / math.prod(size))
                for batch_keys in itertools.batched(group, batch_size):
                    distances = self._measure_batch([missing[key] for key in batch_keys])
                    entries = dict(zip(batch_keys, distances, strict=True))
                    self._store.add(LPIPS_TABLE, LPIPS_BACKBONE, entries)
                    bar.update(len(entries))
        return [table[key] for key in keys]

    @torch.no_grad()
    def _measure_batch(self, pairs: list[tuple[Sample, Sample]]) -> list[float]:
        clean, adversarial = (
            to_float(torch.stack([sample.read() for sample in samples]).to(self._device))
            for samples in zip(*pairs, strict=True)
        )
        return self._network(clean, adversarial, normalize=True).flatten().tolist()

    @cached_property
    def _network(self) -> torch.nn.Module:
        # Slow to import. The public classes can take their backbone only from torchvision's host.
        from torchmetrics.functional.image.lpips import _LPIPS

        network = _LPIPS(net="vgg", pnet_rand=True)
        with safe_open(self._weights_path, "pt") as weights:
            # Its slices keep the layer numbers of `features`: slice2.5.bias is features.5.bias.
            network.net.load_state_dict(
                {
                    name: weights.get_tensor(f"features.{name.partition('.')[2]}")
                    for name in network.net.state_dict()
                }
            )
        return network.to(self._device)


def measure_distortions(
    adversarial_set: AdversarialSet, clean_samples: list[Sample], lpips_meter: LpipsMeter | None
) -> list[Distortion]:
    """Return the PSNR of each image of `adversarial_set`, and its LPIPS with an `lpips_meter`."""
    source, samples = adversarial_set.source, adversarial_set.samples
    psnrs = []
    for clean, sample, metadata in zip(
        clean_samples, samples, adversarial_set.metadata, strict=True
    ):
        assert metadata
        l2 = metadata.l2
        # The first releases stored no L2 norm, and that of a grayscale source is of one channel.
        if l2 is None or (source and source.channel_count != 3):
            l2 = measure_distance(sample.read(), clean.read()).l2
        psnrs.append(10 * math.log10(3 * math.prod(clean.size) / l2**2) if l2 else None)
    if lpips_meter is None:
        return [Distortion(psnr, None) for psnr in psnrs]
    return list(map(Distortion, psnrs, lpips_meter.measure_pairs(clean_samples, samples)))
