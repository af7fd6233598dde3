from .algorithms.bounded.attacks import ApgdCe, ApgdDlr, ApgdTargeted, FabTargeted, Square
from .algorithms.iterative import Attack
from .algorithms.minimum_norm.cw import CarliniWagner
from .algorithms.minimum_norm.deepfool import DeepFool
from .backward.base import BackwardModifier, ModifierState
from .backward.branches import BranchDecay
from .backward.max_pool import SoftPool
from .backward.mixup import FeatureMixup, FeatureTuning
from .backward.relu import SoftRelu
from .backward.residual import SkipGradient
from .backward.silu import SiluGradient
from .backward.transformer.redundancy import Redundancy
from .backward.transformer.token_gradients import AdaptiveTokenTuning, TokenGradientRegularization
from .base import DeadGradientWarning, Result
from .budgets import L2, Linf
from .builder import build
from .entries import MINIMAL, PARTS
from .evaluation.diagnosis import GradientDiagnosis, diagnose_gradient
from .evaluation.evaluator import EvaluationResult, Evaluator
from .evaluation.flags import FLAG_DESCRIPTIONS
from .objectives.features import (
    BlackBoxFeature,
    FeatureDisruption,
    FeatureImportance,
    NeuronAttribution,
)
from .objectives.logits import (
    CalibratedTargetedCrossEntropy,
    CrossEntropy,
    LogOdds,
    Objective,
    TargetedCrossEntropy,
    TargetLogit,
)
from .registry import RECIPES
from .rules.base import Gradient, Rule
from .rules.momentum import Momentum, Nesterov
from .rules.neighborhood import Flatness, NormPenalty, OperatorSampling, Partway, VarianceTuning
from .rules.reweighting import MemberReweighting
from .rules.smoothing import Smooth
from .rules.steps import PatchWise, Sign, UnclippedPatchWise, Unit
from .surrogates.ensemble import Ensemble
from .surrogates.low_rank import low_rank
from .surrogates.svd_fusion import SvdFusion
from .views.augment import Augment
from .views.base import BatchedView, View
from .views.blend import Blend
from .views.blocks import Blocks
from .views.compose import Compose
from .views.geometric import Diverse, Jitter, NearestDiverse
from .views.mixing import Admix
from .views.partners import Partners
from .views.pixelwise import Drop, Fade, Noise, Scale
from .views.rescale import Rescale
from .views.resized_diverse import ResizedDiverse
from .views.shuffle import Shuffle
from .views.spectral import Spectrum

__all__ = [
    "FLAG_DESCRIPTIONS",
    "L2",
    "MINIMAL",
    "PARTS",
    "RECIPES",
    "AdaptiveTokenTuning",
    "Admix",
    "ApgdCe",
    "ApgdDlr",
    "ApgdTargeted",
    "Attack",
    "Augment",
    "BackwardModifier",
    "BatchedView",
    "BlackBoxFeature",
    "Blend",
    "Blocks",
    "BranchDecay",
    "CalibratedTargetedCrossEntropy",
    "CarliniWagner",
    "Compose",
    "CrossEntropy",
    "DeadGradientWarning",
    "DeepFool",
    "Diverse",
    "Drop",
    "Ensemble",
    "EvaluationResult",
    "Evaluator",
    "FabTargeted",
    "Fade",
    "FeatureDisruption",
    "FeatureImportance",
    "FeatureMixup",
    "FeatureTuning",
    "Flatness",
    "Gradient",
    "GradientDiagnosis",
    "Jitter",
    "Linf",
    "LogOdds",
    "MemberReweighting",
    "ModifierState",
    "Momentum",
    "NearestDiverse",
    "Nesterov",
    "NeuronAttribution",
    "Noise",
    "NormPenalty",
    "Objective",
    "OperatorSampling",
    "Partners",
    "Partway",
    "PatchWise",
    "Redundancy",
    "Rescale",
    "ResizedDiverse",
    "Result",
    "Rule",
    "Scale",
    "Shuffle",
    "Sign",
    "SiluGradient",
    "SkipGradient",
    "Smooth",
    "SoftPool",
    "SoftRelu",
    "Spectrum",
    "Square",
    "SvdFusion",
    "TargetLogit",
    "TargetedCrossEntropy",
    "TokenGradientRegularization",
    "UnclippedPatchWise",
    "Unit",
    "VarianceTuning",
    "View",
    "build",
    "diagnose_gradient",
    "low_rank",
]
