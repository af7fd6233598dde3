"""Build a classifier from a user's `file.py:function`, module or callable."""

from dataclasses import replace

from torch import nn

from attacks.core.callables import CallableModel
from attacks.core.modules import get_plain_attributes
from bench.models.checkpoint_metadata import CheckpointMetadata, attach_metadata
from bench.models.checkpoints import read_weights
from bench.models.classifier import Classifier, compute_tensor_digest
from bench.models.published_weights import find_published_metadata, is_library_model
from bench.models.spec import ModelSpec
from bench.models.user_code import call_factory, convert_value_errors, is_user_code_reference
from bench.storage.files import compute_content_key


def accepts_model(model: str) -> bool:
    return is_user_code_reference(model)


def load_model(spec: ModelSpec) -> Classifier:
    """Build the network that `spec.model` refers to, and load any `spec.weights` into it."""
    weights = read_weights(spec.weights)
    with convert_value_errors(spec.name):  # For example, torch rejects an uninitialized lazy layer.
        network, code_digest = call_factory(spec.model)
        metadata = CheckpointMetadata()
        if weights:
            weights.load_into(network, spec.model)
            metadata = weights.metadata
        # Any other module may normalize internally, and an explicit mean or std has precedence.
        if not is_library_model(network) or spec.mean or spec.std:
            metadata = replace(metadata, preprocessing={}, image_size=None)
        elif "mean" not in metadata.preprocessing:
            metadata = find_published_metadata(network) or metadata
        # The function may have read settings from outside its file, such as a temperature.
        settings = [
            (name, value)
            for module in network.modules()
            for name, value in get_plain_attributes(module).items()
            if isinstance(value, int | float | str)
        ]
        definition = {"code": code_digest, "settings": compute_content_key(settings)}
        model = Classifier(spec, network, definition, **metadata.preprocessing)
    if isinstance(network, CallableModel):  # It is white-box wherever a model that it calls is.
        model.identities |= _compute_weight_digests(network.list_called_modules())
    model.assumed_settings = spec.find_unspecified_settings(metadata.preprocessing)
    attach_metadata(model, metadata)
    return model


def _compute_weight_digests(modules: list[nn.Module]) -> set[str]:
    """Return the weights' digest, as `Classifier` computes it, for each outermost module."""
    children = {child for module in modules for child in module.children()}
    weights = [list(module.parameters()) for module in modules if module not in children]
    return {compute_tensor_digest(w.float() for w in tensors) for tensors in weights if tensors}
