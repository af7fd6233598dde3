"""Classify images and flag adversarial ones: Algorithm 2 of the verifier paper, generalized."""

import itertools
import os
import pkgutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import PIL.Image
import torch

from attacks.core.logits import LOGITS
from bench.common.arrays import Array
from bench.common.errors import ConfigError
from bench.common.objects import object_scope, to_plain_value
from bench.common.pixels import convert_to_uint8_rgb, split_images
from bench.common.validation import check_integer, check_number, format_suggestion
from bench.models.classifier import Classifier, compute_identity
from bench.models.hooks import ActivationHook
from bench.models.loading import load_classifier
from bench.models.predictor import Predictor
from bench.models.screen_export import ScreenContext, encode_detector_file
from bench.models.seen_images import SeenImages
from bench.models.spec import ModelSpec, parse_model
from bench.models.timm_loading import load_timm_directory
from bench.models.user_code import is_user_code_reference, load_class
from bench.storage.arrays import read_arrays, to_npz
from bench.storage.detector_file import DETECTOR_FILENAME, read_detector_file, verify_detector_asset
from bench.storage.files import compute_content_key, compute_sha256, write_atomically
from bench.storage.history import HISTORY_DIRECTORY
from datamodules.image_io import EmbeddedImage, ImageSource, read_image
from defenses.builder import build_detector
from defenses.calibration import calibrate_threshold
from defenses.detectors.base import Detector, State
from defenses.detectors.verifier import Verifier
from defenses.observation import Observation
from defenses.registry import LEGACY_COMBINED_CLASS

FLAGGED_LABEL = "forged"
DEFAULT_FALSE_POSITIVE_PERCENT = 5
MAX_PIXELS_PER_BATCH = 2**21

Image = str | os.PathLike[str] | ImageSource | Array | PIL.Image.Image


@dataclass(frozen=True)
class Verdict:
    """The result of screening one image."""

    prediction: int  # The classifier's class index, also for a flagged image.
    score: float
    threshold: float
    flagged: bool  # score > threshold
    label: str  # The class name, or "forged" if flagged.


class Screen:
    """A classifier and a calibrated detector.

    Args:
        path: The directory of a run of `spillover detect`, or one that `save` wrote.
        use: The detector's name. The default is the first detector, or the first verifier if
            `top_k` or `application` is set.
        false_alarms: The false positive rate on correctly classified clean images, in %. The
            default is 5, or the threshold that `save` stored.
        top_k: The rank threshold of a verifier, instead of `false_alarms`.
        application: Selects the `top_k` that minimizes this application's cost.
        classifier: Required only for a module or a Python file, which is never run implicitly.
        code: Likewise, the "file.py:Class" of a user-defined detector.
        device: The classifier's device.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        use: str | None = None,
        *,
        false_alarms: float | None = None,
        top_k: int | None = None,
        application: str | None = None,
        classifier: Any = None,
        code: str | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        directory = Path(path).expanduser()
        saved = read_detector_file(directory)
        if "seen_images" in saved:
            seen_images = SeenImages(saved["seen_images"])
        else:
            seen_images = SeenImages(run_directory=directory)
        if directory.resolve().parent.name == HISTORY_DIRECTORY:
            directory = directory.resolve().parents[1]  # The arrays stay in the run directory.
        entries = dict(saved["detectors"])
        needs_verifier = top_k is not None or application is not None
        candidates = [
            name for name, entry in entries.items() if entry["applications"] or not needs_verifier
        ]
        name = use.lower() if use else next(iter(candidates or entries), "")
        if name not in entries:
            raise ConfigError(
                f"{directory} has no detector {name!r}.{format_suggestion(name, entries)}"
                f" Available detectors: {', '.join(entries) or 'none'}."
            )
        entry = entries[name]
        with object_scope():
            detector_class = _resolve_detector_class(entry, to_plain_value(code))
        detector = build_detector(detector_class, **entry["settings"])
        threshold = _choose_threshold(name, detector, entry, false_alarms, top_k, application)
        state = read_arrays(verify_detector_asset(directory, saved, entry["file"]))
        with object_scope():
            model = _load_saved_classifier(directory, saved, to_plain_value(classifier))
        _restore_calibrated_behavior(model.to(device), saved)
        hooks = [ActivationHook(**hook) for hook in saved["taps"]]
        image_size = tuple(saved["image_size"])
        context = ScreenContext(model, saved["class_names"], image_size, hooks, seen_images)
        self._initialize(context, name, entry, detector, state, threshold)
        self.key = compute_content_key([entry, saved["sha256"][entry["file"]], image_size])

    @classmethod
    def from_fitted(
        cls, context: ScreenContext, name: str, entry: dict[str, Any], state: State
    ) -> Self:
        """Return the screen of a built-in detector that is not stored yet. `entry` is its
        `DetectorEntry`, with a threshold."""
        screen, detector = cls.__new__(cls), build_detector(entry["kind"], **entry["settings"])
        screen._initialize(context, name, entry, detector, state, entry["threshold"])
        return screen

    def _initialize(
        self,
        context: ScreenContext,
        name: str,
        entry: dict[str, Any],
        detector: Detector,
        state: State,
        threshold: float,
    ) -> None:
        self.name, self.threshold = name, threshold
        self.classifier, self.class_names = context.model, context.class_names
        self.image_size, self.seen_images = context.image_size, context.seen_images
        self._context, self._entry, self._detector, self._state = context, entry, detector, state
        self._weights = entry["weights"] and np.array(entry["weights"])
        self._predictor = Predictor(
            context.model, context.hooks if detector.depends_on_model else ()
        )
        self._image_count = 0

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this detector and its threshold to the directory `path`, for `Screen(path)`."""
        directory = Path(path).expanduser()
        if directory.is_file() or (directory / DETECTOR_FILENAME).exists():
            raise ConfigError(
                f"path={directory} is a file or already holds a {DETECTOR_FILENAME}. "
                "Remove it, or choose another directory."
            )

        def write_file(name: str, content: bytes | str) -> None:
            write_atomically(directory / name, content)

        arrays = to_npz(self._state, compress=True)
        filename = f"detectors/{compute_sha256(arrays)[:20]}.npz"
        write_file(filename, arrays)
        entries = {self.name: self._entry | {"file": filename, "threshold": self.threshold}}
        content = encode_detector_file(self._context, entries, directory, write_file)
        write_file(DETECTOR_FILENAME, content)

    def __call__(self, images: Image | Iterable[Image]) -> list[Verdict]:
        """Return a verdict for each of `images`: one image, a batch or an iterable of images.

        An image is a path, a PIL image, or an array or tensor (C, H, W), (H, W, C) or (H, W) of
        uint8 or of floats in [0, 1], which are rounded to 8 bits. Images of another size are
        resized and center-cropped to `image_size`.
        """
        return list(self.stream(images))

    def stream(self, images: Image | Iterable[Image]) -> Iterator[Verdict]:
        """Yield the verdicts of `__call__`, reading `images` one batch at a time."""
        tensors = (read_image(source, self.image_size) for source in iter_image_sources(images))
        batch_size = max(1, MAX_PIXELS_PER_BATCH // (self.image_size[0] * self.image_size[1]))
        for batch in itertools.batched(tensors, batch_size):
            self._image_count += len(batch)
            self._predictor.prepare(self._image_count, self.image_size)
            observation = Observation(torch.stack(batch), self._predictor)
            scores = self._detector.compute_final_score(self._state, self._weights, observation)
            predictions = observation.predictions.tolist()
            for prediction, score in zip(predictions, scores.tolist(), strict=True):
                flagged = not score <= self.threshold  # A NaN score is flagged too.
                label = FLAGGED_LABEL if flagged else self.class_names[prediction]
                yield Verdict(prediction, score, self.threshold, flagged, label)


def _choose_threshold(
    name: str,
    detector: Detector,
    entry: dict[str, Any],
    false_alarms: float | None,
    top_k: int | None,
    application: str | None,
) -> float:
    if sum(choice is not None for choice in (false_alarms, top_k, application)) > 1:
        raise ConfigError(
            "Give one of false_alarms, top_k and application; received "
            f"{false_alarms=}, {top_k=}, {application=}."
        )
    if top_k is None and application is None:
        if false_alarms is None and "threshold" in entry:
            return entry["threshold"]
        return _compute_score_threshold(entry["calibration"], false_alarms)
    if not isinstance(detector, Verifier):
        raise ConfigError(
            f"The detector {name} does not rank classes, so it has no k. "
            "Set false_alarms instead of top_k or application."
        )
    if application is not None:
        top_k_by_name, key = entry["applications"], application.lower().replace("_", "-")
        if key not in top_k_by_name:
            raise ConfigError(
                f"application must be one of {', '.join(top_k_by_name)}, not {application!r}."
            )
        return float(top_k_by_name[key])
    check_integer("top_k", top_k, high=100_000)
    return float(top_k or 0)


def _compute_score_threshold(clean_scores: list[float], false_alarms: float | None) -> float:
    percent = DEFAULT_FALSE_POSITIVE_PERCENT if false_alarms is None else false_alarms
    check_number("false_alarms (in %)", percent, high=100)
    image_count = len(clean_scores)
    if percent != DEFAULT_FALSE_POSITIVE_PERCENT and percent * (image_count + 1) < 100:
        raise ConfigError(
            f"false_alarms is in %, and with {image_count} calibration images must be at least "
            f"{np.ceil(1e4 / (image_count + 1)) / 100:g}, not {percent}."
        )
    return calibrate_threshold(np.array(clean_scores), percent)


def _resolve_detector_class(entry: dict[str, Any], code: str | None) -> Any:
    """Return the registry name of a built-in detector, or the class that `code` refers to."""
    if not entry["code"]:
        if entry["kind"] == "combined" and entry["weights"]:
            return pkgutil.resolve_name(LEGACY_COMBINED_CLASS)
        return entry["kind"]
    if not is_user_code_reference(code):
        raise ConfigError(
            "This detector is in a Python file, which is not run unless you name it: "
            f"code=FILE.py:{entry['kind']}."
        )
    detector_class = load_class(str(code), Detector)
    if detector_class.code_digest != entry["code"]:
        raise ConfigError(f"code={code} is not the code that the detector was calibrated with.")
    return detector_class


def _load_saved_classifier(directory: Path, saved: dict[str, Any], classifier: Any) -> Classifier:
    """Load `classifier` and verify it against `saved`; if None, load the copy in `directory`."""
    expected = saved["classifier"]
    if classifier is not None:
        spec = parse_model(classifier)
        model = load_classifier(spec)
        if compute_identity(model) != expected["identity"] and not spec.mean and not spec.std:
            # Release 0.6.0 gave every model from a Python file [0, 1] pixels.
            model = load_classifier(replace(spec, mean=(0, 0, 0), std=(1, 1, 1)))
        if compute_identity(model) != expected["identity"]:
            raise ConfigError(
                f"classifier={model.name} differs in its weights or preprocessing from "
                f"{expected['name']}, which the detector was fitted to."
            )
        return model
    if not expected["folder"]:
        raise ConfigError(
            f"The detector was fitted to {expected['name']}, which is not loaded unless you name "
            "it as `classifier`."
        )
    for filename in ("config.json", "model.safetensors"):
        path = verify_detector_asset(directory, saved, f"{expected['folder']}/{filename}")
    return load_timm_directory(ModelSpec(str(path.parent), expected["name"]), path.parent)


def _restore_calibrated_behavior(model: Classifier, saved: dict[str, Any]) -> None:
    """Use the output kind and crop size of the calibration, regardless of what a probe infers."""
    expected = saved["classifier"]
    model.spec = replace(model.spec, output=expected.get("output") or LOGITS)
    model.image_size = expected.get("crop_size") and tuple(expected["crop_size"])
    model.seen_images = ()
    model.validate({tuple(saved["image_size"])})


def iter_image_sources(images: Image | Iterable[Image]) -> Iterator[ImageSource]:
    """Yield each of `images`, which are as for `Screen.__call__`, as `read_image` takes it."""
    return itertools.starmap(_to_image_source, enumerate(split_images(images)))


def _to_image_source(index: int, image: Image) -> ImageSource:
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser()
    if isinstance(image, EmbeddedImage):
        return image
    return torch.from_numpy(convert_to_uint8_rgb(image, f"Image {index}"))
