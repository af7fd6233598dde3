"""Paired differences between attacks compare cells at the same sweep point."""

import pytest

from bench.results.comparisons import iter_paired_comparisons
from bench.results.expectations import ExpectationChecker
from bench.results.studies import build_transfer_study
from tests.bench.results.helpers import build_run


def list_pairs(*runs):
    """Return the `sweep` of both cells of each comparison."""
    return [
        (comparison.reference.sweep, comparison.baseline.sweep)
        for comparison in iter_paired_comparisons(build_transfer_study(list(runs)))
    ]


def test_transfer_with_several_seeds_has_one_row_per_attack(work):
    rows = work.run("attacks=i-fgsm,mi-fgsm", "seed=[0,1]")
    assert [(row["sweep"], row["images"], row["seeds"]) for row in rows] == [("", "10", "2")] * 2
    assert {record["sweep"] for record in work.read_table("records")} == {"seed=0", "seed=1"}
    assert work.stdout.count("Paired comparison of") == 1
    assert "60.0 [31.3, 83.2]" in work.stdout  # Neither attack is random: as with one seed.


@pytest.mark.parametrize("seed_lists", [[[0, 1, 2]], [[2], [0, 1]]], ids=["one run", "two runs"])
def test_study_averages_seeds_in_rates_gains_comparisons_and_expectations(seed_lists):
    def predict(name, attack):
        fooled_count = attack.seed + bool(attack.svd) if name == "pgd" else 1
        return "1" * fooled_count + "0" * (4 - fooled_count)

    runs = [build_run(["pgd"], predict, seed=seeds) for seeds in seed_lists]
    runs += [build_run(["pgd"], predict, seed=seeds, svd_layer=["auto"]) for seeds in seed_lists]
    study = build_transfer_study([*runs, build_run(["i-fgsm"], predict)])
    means = [(row.seeds, row.success_rate, row.svd_gain) for row in study.summary.means]
    assert sorted(means, key=lambda row: row[:2]) == [
        (1, 25, None),
        (3, 25, None),
        (3, 50, pytest.approx(25)),
    ]
    (comparison,) = iter_paired_comparisons(study)
    assert comparison.difference.value == pytest.approx(25)
    assert comparison.failure_ratio.value == pytest.approx(200 / 3)
    entry = {"figure": "success_rate", "at_most": 99, "attack": "pgd", "svd": True}
    rows = ExpectationChecker([entry, entry | {"sweep": "seed=2"}]).check([study]).rows
    assert [row.value for row in rows] == pytest.approx([50, 75])


@pytest.mark.parametrize("is_single_run", [True, False])
@pytest.mark.parametrize(
    ("axis", "values"),
    [("steps", [2, 3]), ("step_size", [0.01, 0.02]), ("svd_beta", [0.3, 0.7])],
)
def test_comparison_pairs_swept_values(axis, values, is_single_run):
    attack_lists = [["i-fgsm", "mi-fgsm"]] if is_single_run else [["i-fgsm"], ["mi-fgsm"]]
    runs = [build_run(names, svd_layer=["auto"], **{axis: values}) for names in attack_lists]
    assert list_pairs(*runs) == [(f"{axis}={value}",) * 2 for value in values]


def test_comparison_pairs_cell_without_svd_with_each_svd_setting():
    fused = build_run(["i-fgsm"], svd_layer=["auto"], svd_beta=[0.3, 0.7])
    pairs = list_pairs(fused, build_run(["i-fgsm", "mi-fgsm"]))
    assert pairs == [("svd_beta=0.3", ""), ("svd_beta=0.7", "")]


def test_comparison_pairs_fixed_steps_with_each_step_count():
    fixed = build_run(["i-fgsm"], steps=[2], seed=[0, 1])
    pairs = list_pairs(fixed, build_run(["mi-fgsm"], steps=[2, 3], seed=[0, 1]))
    assert pairs == [("", "steps=2"), ("", "steps=3")]


def test_comparison_ignores_derived_step_size():
    """pgd with 5 steps has the step_size of mef with 4."""
    pairs = list_pairs(*(build_run([name], steps=[4, 5]) for name in ("pgd", "mef")))
    step_counts = [[sweep.split()[0] for sweep in pair] for pair in pairs]
    assert step_counts == [["steps=4"] * 2, ["steps=5"] * 2]


def test_comparison_pairs_different_default_steps():
    names = ["i-fgsm", "spill"]
    pairs = list_pairs(build_run(names), build_run(names, steps=[2]))
    step_counts = [[sweep.split()[0] for sweep in pair] for pair in pairs]
    assert step_counts == [["steps=2"] * 2, ["steps=10", "steps=13"]]
