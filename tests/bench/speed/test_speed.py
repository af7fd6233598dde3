"""`spillover speed` gives all implementations the same workload. No test asserts a duration."""

import pytest

from bench.cli.main import main
from bench.config.loader import load_config
from bench.config.schema import BASELINE_ATTACKS, SpeedConfig
from bench.speed.transfer_attacks import PEER_ATTACKS
from defenses.registry import DETECTOR_CLASSES


@pytest.fixture
def run_speed(capsys):
    def run_command(*settings):
        assert main(["speed", "rounds=1", *settings]) == 0
        return capsys.readouterr().out

    return run_command


def get_timed_rows(output):
    return [line for line in output.splitlines() if "x [" in line]


@pytest.mark.parametrize("attack", ["mi-fgsm", "si-ni-fgsm", "vt-mi-fgsm", "s2i-fgsm"])
def test_transfer_benchmark_success_count_matches_peer(work, run_speed, attack):
    output = run_speed(
        "model=nets.py:victim", "data=data", "limit=10", "steps=2", f"attacks={attack}"
    )
    # Four gray images cross the threshold upward, and one downward.
    assert ["5 of 10" in row for row in get_timed_rows(output)] == [True] * 3
    assert ("lacks" in output) == (attack not in PEER_ATTACKS)


@pytest.mark.parametrize("attack", ["pgd", "cw", "deepfool"])
def test_white_box_benchmark_succeeds_before_and_after_quantization(trained, run_speed, attack):
    model, data = f"model={trained / 'classifier'}", f"data={trained / 'data'}"
    rows = get_timed_rows(run_speed(f"attacks={attack}", model, data, "limit=2"))
    assert len(rows) == 2 + (attack == "deepfool")
    assert rows[-1].split()[-4] == rows[-1].split()[-2] == "2"


def test_commands_benchmark_success_count_matches_peer_script(work, run_speed):
    output = run_speed(
        "features=commands", "model=nets.py:victim", "data=data", "limit=3", "eps=0.3"
    )
    assert ["2 of 3" in row for row in get_timed_rows(output)] == [
        True
    ] * 2  # Of the gray levels 20, 30 and 40.


def test_grid_benchmark_reports_whole_time_above_attack_time(work, run_speed):
    output = run_speed("features=grid", "model=nets.py:victim", "data=data", "limit=1")
    assert "8 cells of 4 images" in output
    assert float(output.split()[-1].removesuffix("x.")) > 1


def test_scoring_benchmark_predictions_match_with_random_weights(trained, run_speed):
    settings = "model=test_resnet", "pretrained=false", f"data={trained / 'data'}"
    output = run_speed("features=scoring", *settings)
    assert ["128 of 128" in row for row in get_timed_rows(output)] == [True] * 2


def test_training_benchmark_converges_and_every_detector_is_timed(trained, run_speed):
    settings = f"train_data={trained / 'data'}", f"train_model={trained / 'classifier'}"
    output = run_speed("features=training,detectors", *settings, "epochs=1")
    assert [float(row.split()[-3][:-1]) > 60 for row in get_timed_rows(output)] == [True] * 2
    assert set(DETECTOR_CLASSES) <= {line.partition(" ")[0] for line in output.splitlines()}


def test_speed_presets_select_baselines_and_random_weights():
    assert tuple(load_config(SpeedConfig, "speed", ["baselines"]).attacks) == BASELINE_ATTACKS
    assert not load_config(SpeedConfig, "speed", ["gpu"]).pretrained
