"""The per-image records of `transfer`, `score` and `evaluate`, the source of all their metrics."""

from dataclasses import KW_ONLY, dataclass

from defenses.constants import ABSTAIN

CellName = tuple[str, str, bool, str]  # Source, attack, SVD and sweep.


@dataclass(frozen=True, slots=True, kw_only=True)
class AdversarialImageMetadata:
    """The metadata of one stored adversarial image."""

    sha256: str
    linf_levels: int
    ssim: float | None
    seconds: float | None  # None for an external image, as is `gradients`.
    gradients: int | None
    dead_gradient: bool
    precision: str
    resized_back: bool
    run: str  # The key of the config, versions and hardware that generated it.
    l2: float | None = None
    over_budget: bool = False  # Of an external image, before any clipping.


@dataclass(frozen=True, slots=True)
class TransferRecord(AdversarialImageMetadata):
    """One victim's predictions on one stored adversarial image, in the victim's class indices."""

    source: str
    attack: str
    svd: bool
    victim: str
    image: str
    label: int
    clean_prediction: int
    adversarial_prediction: int
    labelled: bool  # If not, `label` is the victim's clean prediction.
    white_box: bool
    victim_resize: str
    svd_layer: str
    images_dir: str
    file: str
    _: KW_ONLY
    sweep: str = ""
    target: int | None = None
    feature_layer: str = ""
    backbone: str = ""
    defence: str = ""
    published: str = ""
    psnr: float | None = None  # In dB. None for an unchanged image, whose PSNR is infinite.
    lpips: float | None = None

    @property
    def cell(self) -> CellName:
        """The cell that generated the image."""
        return self.source, self.attack, self.svd, self.sweep

    @property
    def is_correct(self) -> bool:
        """Whether the victim classifies the clean image correctly."""
        return self.clean_prediction == self.label != ABSTAIN

    @property
    def is_fooled(self) -> bool:
        """Whether the attack succeeded. An abstention is not a success."""
        if self.target is not None:
            return self.adversarial_prediction == self.target
        return self.adversarial_prediction not in (self.label, ABSTAIN)


@dataclass(frozen=True, slots=True)
class EvaluationRecord:
    """The worst case that was found for one model, one budget and one image."""

    model: str
    norm: str
    eps: float
    protocol: str
    image: str
    label: int
    labelled: bool  # If not, `label` is the model's clean prediction.
    clean_prediction: int
    adversarial_prediction: int  # The clean prediction, if no attack changed it.
    fooled_8bit: bool = False  # An 8-bit image within the budget has a wrong class too.
    attack: str = ""  # The attack that found a wrong class.
    distance: float | None = None  # Of its float image, in `norm`.
    forward_passes: int = 0  # At this budget alone, as are `gradients` and `seconds`.
    gradients: int = 0
    seconds: float = 0.0
    flags: str = ""  # Separated by spaces.
    file: str = ""  # The 8-bit image, relative to the run directory. The float one ends in .npy.

    @property
    def is_correct(self) -> bool:
        """Whether the model classifies the clean image correctly."""
        return self.clean_prediction == self.label != ABSTAIN

    @property
    def is_robust(self) -> bool:
        """Whether no attack caused a wrong class or an abstention."""
        return self.is_correct and self.adversarial_prediction == self.label

    @property
    def is_robust_8bit(self) -> bool:
        """As `is_robust`, except that a wrong class counts only on an 8-bit image."""
        return self.is_correct and not self.fooled_8bit and self.adversarial_prediction != ABSTAIN

    @property
    def is_fooled(self) -> bool:
        """Whether the worst case is a wrong class. An abstention is not."""
        return self.adversarial_prediction not in (self.label, ABSTAIN)
