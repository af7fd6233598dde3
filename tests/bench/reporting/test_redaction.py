"""Redaction of absolute directories in the names that are logged to W&B."""

import re
from pathlib import Path

import pytest

from bench.reporting.wandb.redaction import redact_paths


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/me/net.py:build", "DIR/net.py:build"),
        ("/home/me/My Models/lr=0.1,seed=2/10:30/w.pt", "DIR/w.pt"),
        ("/home//me/run/", "DIR/run/"),
        ("resnet18@/home/me/w.pt pgd svd eps=8/255", "resnet18@DIR/w.pt pgd svd eps=8/255"),
        ("/home/me/a+/home/me/b", "DIR/a+DIR/b"),
        ("/a/d.py:Blur(file=/a/k.npy)+/a/model", "DIR/d.py:Blur(file=DIR/k.npy)+DIR/model"),
        ("success_rate//home/me/run", "success_rate/DIR/run"),
        ("cost//a/d.py:D//a/b.py:A", "cost/DIR/d.py:D/DIR/b.py:A"),
        ("From /home/me/run: runs/b against SSIM", "From DIR/run: runs/b against SSIM"),
        ("auc/runs/a hf-hub:timm/b eps=8/255 a / b", "auc/runs/a hf-hub:timm/b eps=8/255 a / b"),
    ],
)
def test_redact_paths_replaces_absolute_directories(text, expected):
    assert re.sub(r"dir-[0-9a-f]{8}", "DIR", redact_paths(text)) == expected


def test_redact_paths_is_consistent_in_nested_keys_and_values():
    name = redact_paths("/a/w.pt")
    assert name != redact_paths("/b/w.pt")
    assert redact_paths({"/a/w.pt": [(Path("/a/w.pt"), 1, None)]}) == {name: [[name, 1, None]]}
