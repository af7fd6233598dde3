"""Stored keys and random draws equal those of release 0.6.0, except where the changelog says so.

Class and field names enter both. A failure means that users' stored results would be recomputed,
or reused for other pixels. Change `golden.json` only together with an entry in the changelog.
"""

import json
from pathlib import Path

import pytest

from tests.compatibility import golden_values

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())


@pytest.mark.parametrize(("name", "expected"), GOLDEN["attack_keys"].items())
def test_attack_keys_and_defaults_match_golden(name, expected):
    assert golden_values.compute_attack_keys(name) == expected


@pytest.mark.parametrize(("name", "expected"), GOLDEN["part_keys"].items())
def test_part_key_matches_golden(name, expected):
    assert golden_values.compute_part_key(name) == expected


@pytest.mark.parametrize(("name", "expected"), GOLDEN["victim_keys"].items())
def test_victim_key_matches_golden(name, expected):
    assert golden_values.compute_victim_key(name) == expected


@pytest.mark.parametrize(("name", "expected"), GOLDEN["detector_filenames"].items())
def test_detector_filename_matches_golden(name, expected):
    assert golden_values.compute_detector_filename(name) == expected


@pytest.mark.parametrize(("name", "expected"), GOLDEN["perturbations"].items())
def test_part_draws_match_golden(name, expected):
    assert golden_values.compute_perturbation([name]) == pytest.approx(expected, abs=1e-6)


def test_random_start_draws_match_golden():
    expected = GOLDEN["random_start"]
    assert golden_values.compute_perturbation("pgd") == pytest.approx(expected, abs=1e-6)


def test_pipeline_draws_match_golden():
    assert golden_values.compute_pipeline_draws() == GOLDEN["pipeline_draws"]
