"""Build the classifier, ensemble or defended victim that a `ModelSpec` names."""

from dataclasses import replace

from bench.models.classifier import Classifier, VictimMetadata
from bench.models.composite import DefendedClassifier, EnsembleClassifier
from bench.models.loading import load_classifier
from bench.models.released import hgd
from bench.models.released.converted import CONVERTED_MODELS, load_converted_model
from bench.models.released.published import load_backbones, load_purifier_weights
from bench.models.spec import SCREEN_DEFENCE, ModelSpec
from bench.models.user_code import is_user_code_reference, load_class
from defenses.builder import build_defence
from defenses.inputs.base import Defence

# The value is `VictimMetadata.published`: timm's ports are not the files that papers evaluate.
ADVERSARIALLY_TRAINED_MODELS = {
    "tf_adv_inception_v3": "yes",
    "tf_ens3_adv_inc_v3": "yes",
    "tf_ens4_adv_inc_v3": "yes",
    "tf_ens_adv_inc_res_v2": "yes",
    "inception_v3.tf_adv_in1k": "another port",
    "inception_resnet_v2.tf_ens_adv_in1k": "another port",
}


def load_model(spec: ModelSpec, seed: int = 0) -> Classifier:
    """Load `spec`, any entry of `sources` or `victims`. `seed` keys a victim's random draws."""
    if spec.defence:
        model = _load_defended_model(spec, seed)
    elif spec.members:
        model = EnsembleClassifier(spec, [load_model(member) for member in spec.members])
    else:
        is_converted = spec.model in CONVERTED_MODELS
        model = load_converted_model(spec) if is_converted else load_classifier(spec)
        published = ADVERSARIALLY_TRAINED_MODELS.get(spec.model)
        if published and (is_converted or not spec.weights):
            model.metadata = VictimMetadata(spec.model, "adversarial training", published)
    model.seed = seed
    return model


def _load_defended_model(spec: ModelSpec, seed: int) -> Classifier:
    from bench.models.screen_victim import load_screen_victim  # Slow to import.

    settings = dict(spec.defence or {})
    name = settings.pop("name")
    if name == SCREEN_DEFENCE:
        return load_screen_victim(spec, settings)
    is_user_code = is_user_code_reference(name)
    defence = build_defence(load_class(name, Defence) if is_user_code else name, **settings)
    model: Classifier
    if spec.model != name:
        defence = load_purifier_weights(spec.name, name, defence)
        backbone_spec = replace(spec, defence=None, name=spec.plain_name)
        model = DefendedClassifier(spec, [load_model(backbone_spec)], defence, seed)
        published = "own method" if is_user_code else "other backbone"
    else:
        if name == "hgd":  # The sum of logits has the same argmax as their mean.
            model = EnsembleClassifier(spec, hgd.load_members(spec.name, **defence.settings))
        else:
            backbones = load_backbones(spec.name, name, defence)
            loaded_defence = load_purifier_weights(spec.name, name, defence)
            model = DefendedClassifier(spec, backbones, loaded_defence, seed)
        if name == "nips-r3":
            published = "approximation"
        else:
            published = "yes" if defence == build_defence(name) else "other settings"
    description = " ".join([name, *(f"{key}={value}" for key, value in defence.settings.items())])
    model.metadata = VictimMetadata(model.metadata.backbone, description, published)
    return model
