"""The names of the built-in attacks and parts. Importing this module does not import torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

DEFAULT_EPS = 16 / 255

# Each class is named as "module:Class".
PART_CLASSES = {
    "admix": "attacks.views.mixing:Admix",
    "spectrum": "attacks.views.spectral:Spectrum",
    "noise": "attacks.views.pixelwise:Noise",
    "scale": "attacks.views.pixelwise:Scale",
    "diverse": "attacks.views.geometric:Diverse",
    "shuffle": "attacks.views.shuffle:Shuffle",
    "blocks": "attacks.views.blocks:Blocks",
    "blend": "attacks.views.blend:Blend",
    "augment": "attacks.views.augment:Augment",
    "rescale": "attacks.views.rescale:Rescale",
    "compose": "attacks.views.compose:Compose",
    "jitter": "attacks.views.geometric:Jitter",
    "drop": "attacks.views.pixelwise:Drop",
    "fade": "attacks.views.pixelwise:Fade",
    "partway": "attacks.rules.neighborhood:Partway",
    "variance": "attacks.rules.neighborhood:VarianceTuning",
    "penalty": "attacks.rules.neighborhood:NormPenalty",
    "flatness": "attacks.rules.neighborhood:Flatness",
    "operators": "attacks.rules.neighborhood:OperatorSampling",
    "smooth": "attacks.rules.smoothing:Smooth",
    "momentum": "attacks.rules.momentum:Momentum",
    "nesterov": "attacks.rules.momentum:Nesterov",
    "sign": "attacks.rules.steps:Sign",
    "patchwise": "attacks.rules.steps:PatchWise",
    "odds": "attacks.objectives.logits:LogOdds",
    "targeted": "attacks.objectives.logits:TargetedCrossEntropy",
    "target-logit": "attacks.objectives.logits:TargetLogit",
    "target-calibrated": "attacks.objectives.logits:CalibratedTargetedCrossEntropy",
    "bfa": "attacks.objectives.features:BlackBoxFeature",
    "fda": "attacks.objectives.features:FeatureDisruption",
    "fia": "attacks.objectives.features:FeatureImportance",
    "naa": "attacks.objectives.features:NeuronAttribution",
    "regularize": "attacks.backward.transformer.token_gradients:TokenGradientRegularization",
    "adapt": "attacks.backward.transformer.token_gradients:AdaptiveTokenTuning",
    "redundancy": "attacks.backward.transformer.redundancy:Redundancy",
    "skip": "attacks.backward.residual:SkipGradient",
    "branches": "attacks.backward.branches:BranchDecay",
    "soften": "attacks.backward.relu:SoftRelu",
    "pool": "attacks.backward.max_pool:SoftPool",
    "silu": "attacks.backward.silu:SiluGradient",
    "mixup": "attacks.backward.mixup:FeatureMixup",
    "tuning": "attacks.backward.mixup:FeatureTuning",
    "rdi": "attacks.views.resized_diverse:ResizedDiverse",
    "reweight": "attacks.rules.reweighting:MemberReweighting",
}


class Recipe(NamedTuple):
    """A named attack: a list of parts, and its default settings."""

    parts: str  # In the order in which they act within a step.
    steps: int = 10  # If 1, `steps` and `step_size` are ignored: it is one step of eps.
    random_start: bool = False
    step_size_factor: float = 1.0  # The default step size, as a multiple of eps / steps.
    settings: Mapping[str, Mapping[str, Any]] = {}
    part_classes: Mapping[str, str] = {}  # Subclasses that replace entries of PART_CLASSES.
    step_size_share: float | None = None  # If set, the default step size is this multiple of eps.
    keeps_step_size: bool = True  # Under `max_gradients`. Otherwise it follows the fitted steps.


# The augmentation of NAA's release, which it calls PD. A rate of 1.108 maps 299 px to 331.
PD_SETTINGS: dict[str, Mapping[str, Any]] = {
    "diverse": {"probability": 0.7, "rate": 1.108},
    "patchwise": {"amplification": 2.5, "size": 3, "projection": 0.5},
}
PD_CLASSES = {
    "diverse": "attacks.views.geometric:NearestDiverse",
    "patchwise": "attacks.rules.steps:UnclippedPatchWise",
}
SPILL_SETTINGS: dict[str, Mapping[str, Any]] = {
    "jitter": {"degrees": 5.0, "darkest": 0.6, "rate": 1.0, "reflect": True},
    "branches": {"required": False},
    "soften": {"alignment": 0.25},
    "pool": {"required": False},
    "smooth": {"sigma": 0.45},
    "momentum": {"decay": 0.9},
}
RECIPES = {
    "spill": Recipe(
        "noise jitter branches soften pool odds partway smooth momentum sign",
        13,
        step_size_factor=8,
        settings={"noise": {"copies": 1, "radius": 0.6}} | SPILL_SETTINGS,
        keeps_step_size=False,
    ),
    "spill-targeted": Recipe(
        "jitter branches soften pool target-logit partway smooth momentum sign",
        100,
        step_size_factor=12,
        settings=SPILL_SETTINGS | {"partway": {"share": 0.85}},
        keeps_step_size=False,
    ),
    "fgsm": Recipe("sign", steps=1),
    "i-fgsm": Recipe("sign"),
    "pgd": Recipe("sign", random_start=True, step_size_factor=2.5),
    "mi-fgsm": Recipe("momentum sign"),
    "ni-fgsm": Recipe("nesterov sign"),
    "ti-fgsm": Recipe("smooth sign"),
    "di-fgsm": Recipe("diverse sign"),
    "s2i-fgsm": Recipe("spectrum sign"),
    "si-ni-fgsm": Recipe("scale nesterov sign"),
    "vt-mi-fgsm": Recipe("variance momentum sign"),
    "ti-dim": Recipe("diverse smooth momentum sign"),
    "pi-ti-di-fgsm": Recipe("diverse smooth patchwise"),
    "si-ni-ti-dim": Recipe("scale diverse smooth nesterov sign"),
    "vt-ti-dim": Recipe("diverse variance smooth momentum sign"),
    "admix-ti-dim": Recipe("admix scale diverse smooth momentum sign"),
    "s2i-ti-dim": Recipe("spectrum diverse smooth momentum sign"),
    "fda": Recipe("fda momentum sign"),
    "fia": Recipe("fia momentum sign"),
    "naa": Recipe("naa momentum sign"),
    "mi-pd": Recipe("diverse momentum patchwise", settings=PD_SETTINGS, part_classes=PD_CLASSES),
    "fda-pd": Recipe(
        "diverse fda momentum patchwise", settings=PD_SETTINGS, part_classes=PD_CLASSES
    ),
    "fia-pd": Recipe(
        "diverse fia momentum patchwise", settings=PD_SETTINGS, part_classes=PD_CLASSES
    ),
    "naa-pd": Recipe(
        "diverse naa momentum patchwise", settings=PD_SETTINGS, part_classes=PD_CLASSES
    ),
    "bsr": Recipe("shuffle momentum sign"),
    "sia": Recipe("blocks momentum sign"),
    "sid": Recipe("blend momentum sign"),
    "ops": Recipe("operators momentum sign"),
    "bfa": Recipe("bfa momentum sign"),
    "s4st": Recipe(
        "augment rescale target-calibrated smooth momentum sign",
        900,
        step_size_share=1 / 8,
        settings={"smooth": {"size": 5, "sigma": 2 / 3}},
    ),
    "tgr": Recipe("regularize momentum sign"),
    "att": Recipe("adapt momentum sign"),
    "ll2s": Recipe("redundancy momentum sign"),
    "pgn": Recipe("penalty momentum sign"),
    "mef": Recipe(
        "flatness momentum sign", 20, step_size_factor=2, settings={"momentum": {"decay": 0.5}}
    ),
    "sgm": Recipe("skip momentum sign"),
    "bpa": Recipe("silu momentum sign"),
    **{
        name: Recipe(
            f"rdi {part} target-logit smooth momentum sign",
            300,
            step_size_share=1 / 8,
            settings={"smooth": {"size": 5, "sigma": 2 / 3}},
        )
        for name, part in (("cfm", "mixup"), ("ftm", "tuning"))
    },
    "smer": Recipe("reweight momentum sign", random_start=True),
}

MINIMUM_NORM_CLASSES = {
    "cw": "attacks.algorithms.minimum_norm.cw:CarliniWagner",
    "deepfool": "attacks.algorithms.minimum_norm.deepfool:DeepFool",
}

SEARCH_CLASSES = {
    "apgd-ce": "attacks.algorithms.bounded.attacks:ApgdCe",
    "apgd-dlr": "attacks.algorithms.bounded.attacks:ApgdDlr",
    "apgd-t": "attacks.algorithms.bounded.attacks:ApgdTargeted",
    "fab-t": "attacks.algorithms.bounded.attacks:FabTargeted",
    "square": "attacks.algorithms.bounded.attacks:Square",
}
ATTACK_NAMES = (*RECIPES, *SEARCH_CLASSES, *MINIMUM_NORM_CLASSES)
