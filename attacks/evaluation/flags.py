"""The indicators of attack failure, and their meanings. Importing this needs no torch."""

NO_GRADIENT = "no-gradient"
RANDOMIZED = "randomized"
NON_FINITE_GRADIENT = "non-finite-gradient"
ZERO_GRADIENT = "zero-gradient"
SATURATED_LOGITS = "saturated-logits"
HIGH_FREQUENCY_GRADIENT = "high-frequency-gradient"
GRADIENT_MISMATCH = "gradient-mismatch"
BLACK_BOX_WINS = "black-box-wins"
SURROGATE_GRADIENT_WINS = "surrogate-gradient-wins"
VERIFICATION_MISMATCH = "verification-mismatch"

FLAG_DESCRIPTIONS = {
    NO_GRADIENT: "the model has no gradient with respect to the pixels",
    RANDOMIZED: "the model's output for one image varies between calls",
    NON_FINITE_GRADIENT: "the gradient is NaN or infinite",
    ZERO_GRADIENT: "the gradient is zero, as behind rounding or a saturated activation",
    SATURATED_LOGITS: "the logits are so far apart that the cross-entropy's gradient underflows",
    HIGH_FREQUENCY_GRADIENT: "the gradient changes direction within a fraction of 1/255",
    GRADIENT_MISMATCH: "the gradient disagrees with finite differences of the logits",
    BLACK_BOX_WINS: "a gradient-free search broke an image on which gradient attacks had failed",
    SURROGATE_GRADIENT_WINS: "a repaired or transferred gradient broke an image",
    VERIFICATION_MISMATCH: "the victim did not confirm an example that fooled the attacked module",
}
