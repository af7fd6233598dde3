"""The names of the built-in data sets. Importing this module does not import torch."""

EMBEDDED_IMAGE_SUFFIXES = (".npz", ".parquet")  # Such a file refers to no other file.
BUILT_IN_DATASETS = {
    "samples": "8 unlabeled photographs that scikit-image and scikit-learn ship",
    "nips2017": "the 1,000 ImageNet-compatible images, downloaded on first use (150 MB)",
    "digits": "scikit-learn's handwritten digits at 32 px: 1,198 to train and 599 to test",
    "cifar100": "50,000 and 10,000 images of 100 classes, downloaded on first use (170 MB)",
}
