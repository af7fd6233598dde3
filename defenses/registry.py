"""The built-in defences and detectors as "module:Class". Importing this does not import torch."""

DEFENCE_CLASSES = {
    "jpeg": "defenses.inputs.jpeg:Jpeg",
    "rp": "defenses.inputs.resize_pad:ResizeAndPad",
    "nips-r3": "defenses.inputs.nips_r3:NipsR3",
    "hgd": "defenses.inputs.hgd:GuidedDenoiser",
    "rs": "defenses.inputs.smoothing:Smoothing",
    "nrp": "defenses.inputs.nrp:RepresentationPurifier",
}
DETECTOR_CLASSES = {
    "combined": "defenses.detectors.combined.detector:Combined",
    "forest": "defenses.detectors.forest:Forest",
    "knn": "defenses.detectors.knn:Knn",
    "feature-forest": "defenses.detectors.feature_forest:FeatureForest",
    "dknn": "defenses.detectors.dknn:DeepKnn",
    "lid": "defenses.detectors.lid:Lid",
    "mahalanobis": "defenses.detectors.mahalanobis:Mahalanobis",
    "nnif": "defenses.detectors.nnif:Nnif",
    "max-softmax": "defenses.detectors.max_softmax:MaxSoftmax",
    "feature-squeezing": "defenses.detectors.feature_squeezing:FeatureSqueezing",
}
# Scores a `combined` that release 0.6.0 or earlier stored.
LEGACY_COMBINED_CLASS = "defenses.detectors.combined.legacy:LegacyCombined"
