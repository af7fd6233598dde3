"""The purifier weights and the backbones that each input defence was published with."""

from dataclasses import replace

from bench.common.errors import ConfigError
from bench.models.checkpoints import WeightsFile
from bench.models.classifier import Classifier
from bench.models.loading import load_classifier
from bench.models.released.converted import load_converted_model
from bench.models.released.files import find_released_files
from bench.models.spec import ModelSpec
from defenses.inputs.base import Defence, NeuralPurifier
from defenses.inputs.hgd import IMAGENET_MEAN, IMAGENET_STD

PURIFIER_FILENAMES = {"hgd": "denoise_res_015.ckpt", "nrp": "NRP.pth"}
BACKBONES = {
    "jpeg": ["tf_ens3_adv_inc_v3"],
    "nrp": ["tf_ens3_adv_inc_v3"],
    "rp": ["tf_ens_adv_inc_res_v2"],
    "nips-r3": ["tf_ens_adv_inc_res_v2", "tf_adv_inception_v3", "tf_resnet_v2_152"],
}
RELEASED_SIGMAS = (0.25, 0.5, 1.0)
VGG_SUBSTITUTE = "vgg16.tv_in1k"  # Reading the released VGG-16 requires TensorFlow.
VGG_MEAN = (123.68 / 255, 116.78 / 255, 103.94 / 255)


def load_purifier_weights(model_name: str, defence_name: str, defence: Defence) -> Defence:
    """Return `defence` with its released network, if it has one. `model_name` is for errors."""
    if not isinstance(defence, NeuralPurifier):
        return defence
    (path,) = find_released_files(model_name, [PURIFIER_FILENAMES[defence_name]])
    WeightsFile(path).load_into(network := defence.build_architecture(), defence_name)
    return replace(defence, network=network.eval().requires_grad_(False))


def load_backbones(model_name: str, defence_name: str, defence: Defence) -> list[Classifier]:
    """Load the published backbones of `defence`. `model_name` is for errors."""
    if defence_name == "rs":
        return [_load_smoothed_resnet(model_name, defence.settings["sigma"])]
    filenames = [PURIFIER_FILENAMES[defence_name]] if defence_name in PURIFIER_FILENAMES else []
    filenames += [f"{model}.npy" for model in BACKBONES[defence_name]]
    find_released_files(model_name, filenames)  # Reports all missing files in one error.
    specs = [ModelSpec(model, model) for model in BACKBONES[defence_name]]
    if defence_name != "nips-r3":
        return [load_converted_model(specs[0], "rp" if defence_name == "rp" else "main")]
    # The released code applies the preprocessing of its VGG-16 to its ResNet too.
    resnet = replace(specs[2], mean=VGG_MEAN, std=(1 / 255,) * 3, input_size=(224, 224))
    vgg = load_classifier(ModelSpec(VGG_SUBSTITUTE, VGG_SUBSTITUTE))
    return [
        *(load_converted_model(spec, defence_name) for spec in specs[:2]),
        vgg,
        load_converted_model(resnet),
    ]


def _load_smoothed_resnet(model_name: str, sigma: float) -> Classifier:
    if sigma not in RELEASED_SIGMAS:
        raise ConfigError(
            f"rs has released models for sigma in {RELEASED_SIGMAS}, not {sigma}. "
            "For another sigma, use rs+MODEL."
        )
    (path,) = find_released_files(model_name, [f"resnet50/noise_{sigma:.2f}/checkpoint.pth.tar"])
    label = f"resnet50 noise_{sigma:.2f}"
    spec = ModelSpec("resnet50.tv_in1k", label, str(path), IMAGENET_MEAN, IMAGENET_STD, (224, 224))
    return load_classifier(spec)
