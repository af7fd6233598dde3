"""Compute the keys and random draws that stored runs depend on.

This module is the only part of the golden tests that imports internal names, so a refactoring
edits it and leaves `golden.json` unchanged.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

import attacks
from attacks.core.counter_rng import RandomKeys
from attacks.core.rng import RandomStream
from bench.jobs.detect.activations import ActivationExtractor
from bench.jobs.detect.dataset import assign_splits, permute_perturbation
from bench.jobs.detect.fitting import FittedDetector
from bench.models.classifier import Classifier
from bench.models.composite import DefendedClassifier, EnsembleClassifier
from bench.models.defended_predictor import create_predictor
from bench.models.screen_victim import Screening
from bench.models.spec import ModelSpec
from bench.pipeline.cells import plan_cell, serialize_component
from bench.storage.files import compute_content_key
from defenses.builder import build_defence, build_detector
from defenses.detectors.base import Training
from defenses.inputs.base import Defence, NeuralPurifier

IMAGE_SIZE = (12, 12)
CPU = torch.device("cpu")


def build_network():
    """Return a network whose weights are exact binary fractions, equal on every platform."""
    network = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 4, 3, 2, 1), nn.Tanh()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3)),
    )
    for parameter in network.parameters():
        values = (torch.arange(parameter.numel()) * 7 % 17 - 8) / 32
        parameter.data = values.view_as(parameter)
    return network.eval()


def build_classifier():
    return Classifier(ModelSpec("golden", "golden"), build_network(), {"code": "golden"})


def build_images():
    """Return two uint8 images of shape (3, 12, 12)."""
    return (torch.arange(2 * 3 * 144) * 37 % 199 + 28).byte().view(2, 3, *IMAGE_SIZE)


def compute_attack_keys(name):
    """Return the cell keys without and with SVD fusion, and a digest of the default settings."""
    source, attack = build_classifier(), attacks.build(name, precision="fp32")
    variants = [attack]
    if name in attacks.RECIPES and not attack.feature_layer:
        variants.append(replace(attack, svd=attacks.SvdFusion("network.2")))
    keys = [plan_cell(source, name, variant, IMAGE_SIZE, CPU, []).key for variant in variants]
    settings = serialize_component(attack)
    settings.pop("compile", None)  # Added after 0.6.0, and not keyed.
    if not settings.get("modifiers"):  # Added after 0.6.0, and not keyed if empty.
        settings.pop("modifiers", None)
    return {"cells": keys, "settings": compute_content_key(settings)}


def compute_part_key(name):
    attack = attacks.build([name], precision="fp32")
    return plan_cell(build_classifier(), name, attack, IMAGE_SIZE, CPU, []).key


def compute_victim_key(name):
    backbone = build_classifier()
    if name == "plain":
        return backbone.key
    if name == "ensemble":
        return EnsembleClassifier(backbone.spec, [backbone, backbone]).key
    defence = Screening("key", 0.5, None) if name == "screen" else build_defence(name)
    if isinstance(defence, NeuralPurifier):
        defence = replace(defence, network=build_network())
    return DefendedClassifier(backbone.spec, [backbone], defence, 3).key


def compute_detector_filename(name):
    store = SimpleNamespace(
        get_or_create_arrays=lambda *arguments, **keywords: {}
    )  # Skips the fit.
    observer = ActivationExtractor(build_classifier(), IMAGE_SIZE, store, CPU)
    training = Training(SimpleNamespace(images=build_images()), np.array([0, 1]), 3, 5)
    return FittedDetector(name, build_detector(name), training, observer).file


def compute_perturbation(parts, **settings):
    """Return samples of an L2 perturbation, which is continuous in every random draw."""
    images = build_images().double() / 255
    attack = attacks.build(parts, norm="l2", eps=1.0, steps=2, seed=5, **settings)
    adversarial = attack(build_network().double(), images, torch.tensor([0, 1]))
    return (adversarial - images).flatten()[::108].tolist()


def compute_pipeline_draws():
    """Return draws whose seeds contain the literals `start`, `defence`, `split` and `noise`."""

    class DrawRecorder(Defence):
        def classify(self, pixels, streams, models):
            return [stream.scalars().getrandbits(16) for stream in streams]

    images, backbone = build_images(), build_classifier()
    start = attacks.Linf(8 / 255, True).start(
        images[:1] / 255, RandomKeys.from_streams([RandomStream((5,))])
    )
    victim = DefendedClassifier(backbone.spec, [backbone], DrawRecorder(), 3)
    return {
        "start": (255 * start).round().int().flatten()[:8].tolist(),
        "defence": create_predictor(victim).predict_classes(images),
        "split": [assign_splits(images, seed).tolist() for seed in range(6)],
        "noise": permute_perturbation(images[0], images[1] // 16 + images[0] - 8, 5)
        .flatten()[:8]
        .tolist(),
    }
