"""Attacks in plain PyTorch, on any module that maps [0, 1] pixels to logits.

attack = attacks.build("mi-fgsm", eps=16 / 255, steps=10, svd_layer="Mixed_6e")
adversarial = attack(model, images, labels)
"""

import lazy_loader

# The names of __init__.pyi, imported on first use so that `attacks.registry` needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
