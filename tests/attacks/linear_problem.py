"""A linear classifier, whose distance to the decision boundary has a closed form."""

import math

import torch
from torch import nn


def compute_distance(images, clean, norm):
    return (images - clean).flatten(1).norm(math.inf if norm == "linf" else 2, dim=1)


@torch.no_grad()
def create_linear_problem(class_count, norm, image_count=24, shape=(3, 4, 4)):
    """Return a model, 8-bit images, its predictions, their distances to the boundary, and an eps
    in the widest gap between central distances. The box [0, 1] constrains no attack."""
    torch.manual_seed(class_count)
    layer = nn.Linear(math.prod(shape), class_count)
    layer.weight.normal_()
    layer.bias.copy_(-0.5 * layer.weight.sum(1))
    model = nn.Sequential(nn.Flatten(), layer).eval()
    images = torch.randint(64, 192, (image_count, *shape)) / 255
    logits = model(images)
    labels = logits.argmax(1)
    dual_norms = (layer.weight[labels, None] - layer.weight).norm(1 if norm == "linf" else 2, dim=2)
    distances = ((logits.amax(1, keepdim=True) - logits) / dual_norms).nan_to_num(math.inf).amin(1)
    central = distances.sort().values[image_count // 3 : -image_count // 3]
    gap = central.diff().argmax()
    return model, images, labels, distances, float(central[gap : gap + 2].mean())
