"""Each job's settings, with their defaults and their help."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from bench.common.errors import ConfigError
from bench.config.values import parse_budget, parse_pixel_amount

NORMS = ("linf", "l2")
PROTOCOLS = ("fast", "standard", "rand")
MAX_BUDGET_COUNT = 100
WANDB_MODES = ("offline", "online", "disabled")
SPEED_FEATURES = ("attacks", "scoring", "training", "detectors", "commands", "grid")
BASELINE_ATTACKS = (  # Those of the SVD paper.
    *("mi-fgsm", "di-fgsm", "s2i-fgsm", "si-ni-fgsm", "vt-mi-fgsm", "ti-dim", "pi-ti-di-fgsm"),
    *("si-ni-ti-dim", "vt-ti-dim", "admix-ti-dim", "s2i-ti-dim"),
)
WHITE_BOX_ATTACKS = ("fgsm", "pgd", "cw", "deepfool")
IMAGE_SIZE_HELP = "resize and center-crop images to this side when reading them"
CHUNK_SIZE_HELP = "inputs per forward pass; bounds the memory"
LPIPS_HELP = "also measure LPIPS; downloads VGG-16"
MAX_IMAGE_SIDE = 8000
DEFAULT_VICTIMS = ["inc-v3", "inc-v4", "incres-v2"]


def setting(default: Any, help_text: str, choices: Sequence[str] = (), **constraints: float) -> Any:
    """Declare a field. `constraints` are pydantic's, such as `ge`, `le` and `min_length`.

    A string or list whose default is not empty must not be empty.
    """
    if default and isinstance(default, str | list):
        constraints.setdefault("min_length", 1)
    metadata = {"help": help_text, "choices": choices, **constraints}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class JobConfig:
    """The base class. `bench.config.loader.build_config` validates types and constraints.

    Pixel amounts stay strings such as "16/255", because config.yaml and the training key hold them
    as they were written. The `*_value` properties parse them.
    """

    __pydantic_config__: ClassVar[Any] = {"coerce_numbers_to_str": True, "allow_inf_nan": False}


@dataclass
class DeviceConfig(JobConfig):
    accelerator: str = setting("auto", "auto is cuda if available", ("auto", "cpu", "cuda", "mps"))


@dataclass
class WandbConfig(JobConfig):
    wandb: str = setting("offline", "only online uploads", WANDB_MODES)
    wandb_project: str = setting("spillover", "the W&B project")


@dataclass
class DistributedConfig(DeviceConfig):
    """Settings of a job that can run in several processes."""

    devices: int = setting(1, "GPUs per node, or processes on a CPU", ge=1, le=256)
    num_nodes: int = setting(1, "machines; they must share `out`", ge=1, le=4096)


@dataclass
class ExpectationConfig(WandbConfig):
    """Settings of a job whose metrics can be checked against bounds."""

    expect: list[Any] = setting([], "bounds to meet, as {figure: auc, at_least: 90}")
    wandb_images: bool = setting(False, "log example images to W&B too")


@dataclass
class ScoringConfig(ExpectationConfig, DeviceConfig):
    """Settings of the jobs that score stored images."""

    data: str = setting("samples", "a built-in data set, a directory, or a label table")
    limit: int | None = setting(None, "use the first N test images", ge=1)
    image_size: int | None = setting(None, IMAGE_SIZE_HELP, ge=1, le=MAX_IMAGE_SIDE)
    label_offset: int = setting(0, "added to every label")
    batch_size: int | None = setting(None, "images per stored batch", ge=1)
    min_clean_accuracy: float = setting(10.0, "stop below this, in %, or near chance", ge=0)
    include_seen: bool = setting(False, "also count images that a model was fitted on")


@dataclass
class AttackGridConfig(ScoringConfig, DistributedConfig):
    """Settings of the jobs that run attacks."""

    precision: str = setting(
        "auto", "of crafting; scoring is fp32", ("auto", "fp32", "bf16", "int8")
    )
    chunk_size: int | None = setting(None, CHUNK_SIZE_HELP, ge=1)


@dataclass
class TransferConfig(AttackGridConfig):
    sources: list[Any] = setting(["inc-v3"], "models to craft on; an inner list is an ensemble")
    victims: list[Any] = setting(DEFAULT_VICTIMS, "models and defences to score on")
    attacks: list[Any] = setting(["mi-fgsm"], "names, parts joined by +, code, or mappings")
    norm: str = setting("linf", "the norm of the budget", NORMS)
    eps: list[str] = setting([], "the budget, on pixels in [0, 1]; empty is 16/255")
    steps: list[int] = setting([], "empty is each attack's default, mostly 10")
    step_size: list[str] = setting([], "empty is each attack's default, mostly eps / steps")
    max_gradients: list[int] = setting([], "fit each attack to this many gradients per image")
    seed: list[int] = setting([0], "seeds every random draw")
    svd: list[bool] = setting([False, True], "run without SVD fusion, with it, or both")
    svd_layer: list[str] = setting(["auto"], "the layer to decompose; a model's own setting wins")
    svd_beta: list[float] = setting([0.5], "the weight of the plain logits")
    svd_top_k: list[int] = setting([1], "singular values kept")
    compile: bool = setting(False, "compile the gradient; on a GPU also use CUDA graphs")
    skip_missing: bool = setting(False, "skip models whose weights are unavailable")
    lpips: bool = setting(False, LPIPS_HELP)
    dry_run: bool = setting(False, "print the grid and its cost; write nothing")
    out: str = setting("runs/transfer", "the run directory")

    def __post_init__(self) -> None:
        for eps in self.eps:
            parse_budget("eps", eps, self.norm)


@dataclass
class EvaluateConfig(ScoringConfig, DistributedConfig):
    model: list[Any] = setting(["resnet18.a1_in1k"], "one or more models, with any defences")
    norm: str = setting("linf", "the norm of the budget", NORMS)
    eps: list[str] = setting([], "budgets, on pixels in [0, 1]; empty is 4/255")
    protocol: str = setting("fast", "standard and rand are AutoAttack's", PROTOCOLS)
    sources: list[Any] = setting([], "models to transfer from, if the gradient is unreliable")
    seed: int = setting(0, "seeds every random draw")
    chunk_size: int | None = setting(None, CHUNK_SIZE_HELP, ge=1)
    out: str = setting("runs/evaluate", "the run directory")

    def __post_init__(self) -> None:
        if self.norm == "l2" and not self.eps:
            raise ConfigError("norm=l2 needs an eps: the maximum L2 norm of a perturbation.")
        if (count := len(self.eps_values)) > MAX_BUDGET_COUNT:
            raise ConfigError(f"eps has {count} values, over the limit of {MAX_BUDGET_COUNT}.")

    @property
    def eps_values(self) -> list[float]:
        """The distinct budgets, in ascending order."""
        return sorted({parse_budget("eps", eps, self.norm) for eps in self.eps or ["4/255"]})


@dataclass
class ScoreConfig(ScoringConfig):
    adversarial: str = setting("adversarial", "the directory of images, named as their originals")
    victims: list[Any] = setting(DEFAULT_VICTIMS, "models and defences to score on")
    norm: str = setting("linf", "the norm of the budget", NORMS)
    eps: str | None = setting(None, "the claimed budget of the images; null is 16/255")
    over_budget: str = setting(
        "clip", "the action for images over the budget", ("clip", "keep", "fail")
    )
    missing: str = setting(
        "fail", "an image without a file is a failed attack, or is skipped", ("fail", "skip")
    )
    source: Any = setting(None, "the model that they were crafted on, to mark white-box victims")
    attack: str | None = setting(None, "their name in the tables; null is the directory's")
    targeted: bool = setting(False, "success is the label table's target class")
    seed: int = setting(0, "seeds the victims' random draws")
    skip_missing: bool = setting(False, "skip models whose weights are unavailable")
    lpips: bool = setting(False, LPIPS_HELP)
    devices: int = setting(1, "only 1 is supported", ge=1, le=1)
    out: str = setting("runs/score", "the run directory")

    def __post_init__(self) -> None:
        parse_budget("eps", self.eps or 0, self.norm)

    @property
    def eps_value(self) -> float | None:
        return None if self.eps is None else parse_budget("eps", self.eps, self.norm)


@dataclass
class AnalyzeConfig(DeviceConfig):
    run: str = setting("runs/transfer", "the run directory of `spillover transfer`")
    data: str | None = setting(None, "null is the run's; set it if the images have moved")
    sources: list[Any] = setting([], "empty is the run's; a Python file must be named")
    victims: list[Any] = setting([], "models to compare the sources with; likewise")
    layers: list[str] = setting([], "of the source; empty is its last four stages")
    limit: int = setting(1000, "use the first N images", ge=5, le=5000)
    pictures: int = setting(3, "draw Eigen-CAM for the first N images", ge=0, le=1000)
    out: str | None = setting(None, "null is RUN/analysis")


@dataclass
class TrainConfig(WandbConfig, DistributedConfig):
    data: str = setting("digits", "digits, cifar100, class directories, or a label table")
    limit: int | None = setting(None, "train on the first N images", ge=2)
    test_limit: int | None = setting(None, "test on the first N held-out images", ge=1)
    include_seen: bool = setting(False, "also test on images that the model is trained on")
    image_size: int | None = setting(None, IMAGE_SIZE_HELP, ge=1, le=MAX_IMAGE_SIDE)
    model: str = setting("resnet10t", "a timm id, or a trained classifier to fine-tune")
    pretrained: bool | None = setting(None, "null is true, except for a timm id without a tag")
    input_size: int | None = setting(None, "the input side of the network", ge=1, le=MAX_IMAGE_SIDE)
    epochs: int = setting(10, "passes over the training images", ge=1)
    batch_size: int = setting(128, "images per step, over all devices", ge=2)
    lr: float = setting(1e-3, "AdamW's peak learning rate", ge=0)
    weight_decay: float = setting(0.05, "AdamW's, on weight matrices", ge=0)
    label_smoothing: float = setting(0.1, "of the cross-entropy", ge=0, le=1)
    shift: float = setting(0.125, "random shift, as a fraction of the side", ge=0, le=0.5)
    flip: bool | None = setting(None, "random mirroring; null is true, except for digits")
    adversarial_eps: str = setting("0", "train on PGD images of this budget, such as 8/255")
    adversarial_steps: int = setting(7, "steps of that PGD", ge=1)
    noise_sigma: str = setting(
        "0", "train on images with Gaussian noise of this standard deviation"
    )
    seed: int = setting(0, "seeds the initial weights and every draw", ge=0, le=2**32)
    precision: str = setting(
        "auto", "of mixed-precision training; testing is fp32", ("auto", "fp32", "bf16", "fp16")
    )
    workers: int = setting(2, "processes that decode a set too large for memory", ge=0)
    out: str = setting("runs/train", "the run directory")

    def __post_init__(self) -> None:
        parse_pixel_amount("adversarial_eps", self.adversarial_eps)
        parse_pixel_amount("noise_sigma", self.noise_sigma, maximum=2)  # Smoothing uses up to 1.
        if self.batch_size < (minimum := 2 * self.devices * self.num_nodes):
            raise ConfigError(
                f"batch_size={self.batch_size} must be at least {minimum}: "
                "each device needs two images per step."
            )

    @property
    def adversarial_eps_value(self) -> float:
        return parse_pixel_amount("adversarial_eps", self.adversarial_eps)

    @property
    def noise_sigma_value(self) -> float:
        return parse_pixel_amount("noise_sigma", self.noise_sigma, maximum=2)

    @property
    def flips(self) -> bool:
        return self.data != "digits" if self.flip is None else self.flip


@dataclass
class DetectConfig(AttackGridConfig):
    data: str = setting("digits", "digits, cifar100, class directories, or a label table")
    classifier: Any = setting("runs/train", "the model to attack and to fit detectors to")
    sources: list[Any] = setting([], "other models to transfer the attacks from")
    white_box: bool = setting(True, "false runs the attacks only on `sources`")
    victims: list[Any] = setting([], "other models to score the images on")
    attacks: list[Any] = setting(["fgsm", "deepfool", "cw", "pgd"], "names or mappings")
    eps: list[str] = setting([], "empty is the verifier paper's: 0.007 for fgsm, else 0.03")
    steps: list[int] = setting([], "empty is the verifier paper's: 40 for pgd, 50 without eps")
    seed: int = setting(0, "seeds every random draw")
    detectors: list[Any] = setting(
        ["all"], "names or mappings; screen uses the first", min_length=0
    )
    train_limit: int | None = setting(None, "fit on the first N training images", ge=2)
    top_k: list[int] = setting(
        [1, 22], "the fixed k of the verifier paper's protocol", min_length=0
    )
    costs: list[float] = setting([], "your own weights of the decisions a to f")
    adaptive_limit: int = setting(100, "test images for the adaptive attack on each detector", ge=0)
    adaptive_eps: str | None = setting(None, "its L-infinity budget; null is the run's largest")
    adaptive_steps: int = setting(100, "its maximum step count", ge=1, le=10_000)
    out: str = setting("runs/detect", "the run directory")

    def __post_init__(self) -> None:
        parse_pixel_amount("adaptive_eps", self.adaptive_eps or 0)
        for eps in self.eps:
            parse_pixel_amount("eps", eps)
        if any(k < 1 for k in self.top_k):
            raise ConfigError(f"top_k counts from 1, not {min(self.top_k)}.")
        if len(self.costs) not in (0, 6) or not all(0 <= cost < 1e9 for cost in self.costs):
            raise ConfigError(
                "costs takes six numbers of 0 or more (the gains a-c, the costs d-f), "
                f"not {self.costs}."
            )

    @property
    def adaptive_eps_value(self) -> float | None:
        return (
            None
            if self.adaptive_eps is None
            else parse_pixel_amount("adaptive_eps", self.adaptive_eps)
        )


@dataclass
class ScreenConfig(DeviceConfig):
    detector: str = setting("runs/detect", "the run directory of `spillover detect`")
    data: str = setting("digits", "the images: a built-in data set or a directory")
    limit: int | None = setting(None, "use the first N images", ge=1)
    use: str | None = setting(None, "the detector's name; null is the first that applies")
    false_alarms: float | None = setting(None, "the false positive rate in %; null is 5")
    top_k: int | None = setting(None, "or, for a verifier: flag a class outside its top k", ge=1)
    application: str | None = setting(
        None, "or, for a verifier: the minimum-cost k of this application"
    )
    classifier: Any = setting(None, "required for a Python file, which runs only if named")
    code: str | None = setting(None, "likewise file.py:Class, if the detector is your own")
    out: str = setting("runs/screen", "the run directory")


@dataclass
class ReportConfig(ExpectationConfig):
    runs: list[str] = setting(
        ["runs/transfer"], "run directories; they may be named without `runs=`"
    )
    all: bool = setting(False, "include every finished command, not only the last")
    pictures: bool = setting(True, "put example images in the page")
    wandb: str = setting("disabled", "only online uploads", WANDB_MODES)
    out: str | None = setting(None, "null is RUN/report for one run, and else runs/report")


@dataclass
class SpeedConfig(DeviceConfig):
    data: str = setting("samples", "a built-in data set, a directory, or a label table")
    eps: str = setting("16/255", "the L-infinity budget, on pixels in [0, 1]")
    steps: int = setting(10, "steps of each attack", ge=1)
    model: str = setting("inc-v3", "the model to attack and to score")
    pretrained: bool = setting(True, "false gives a timm model random weights, with no download")
    features: list[str] = setting([], "empty is all, unless `attacks` is set", SPEED_FEATURES)
    attacks: list[str] = setting(
        [],
        "empty is mi-fgsm; the last four ignore eps and steps, and run as in `detect`",
        (*BASELINE_ATTACKS, "spill", "bsr", "sia", *WHITE_BOX_ATTACKS),
    )
    limit: int = setting(8, "images in each timed run; scoring takes 16 times as many", ge=1)
    compile: bool = setting(False, "also time each transfer attack with compile=true")
    rounds: int = setting(3, "interleaved timed runs of each implementation", ge=1)
    train_data: str = setting("digits", "labelled images, for training and detectors")
    train_model: str = setting("resnet10t", "the model to train on them")
    train_limit: int | None = setting(None, "use the first N of them", ge=2)
    epochs: int = setting(3, "epochs of that training", ge=1)

    def __post_init__(self) -> None:
        parse_pixel_amount("eps", self.eps)

    @property
    def eps_value(self) -> float:
        return parse_pixel_amount("eps", self.eps)


@dataclass
class DownloadConfig(JobConfig):
    url: str | None = setting(None, "a mirror of the archive, or file:///a/saved/copy.zip")
    out: str | None = setting(None, "null is the cache directory of data=nips2017")
