"""The tables and notes of a detection study."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from bench.reporting.document import Heading, Note, Section, Table, drop_empty_sections, mark_best
from bench.reporting.text import format_estimate, format_number
from bench.results.caveats import format_caveats
from bench.results.detection import DetectionTables
from bench.results.detection_records import CONTROL_NAMES, format_attack_label
from bench.results.intervals import get_estimate
from bench.results.paired_protocol import DetectorRow
from bench.results.stored_cells import BudgetSpec
from bench.results.studies import DetectionStudy

MIN_PAIR_COUNT = 30  # With fewer, a note warns.
# The smallest calibration sets that bound the false positive rate (FPR) at 5% and at 1%.
MIN_CALIBRATION_COUNT_AT_5 = 19
MIN_CALIBRATION_COUNT_AT_1 = 99


def build_detection_sections(study: DetectionStudy) -> list[Section]:
    """Return the tables of the attacks and of both protocols of `study`, and its notes."""
    tables = study.tables
    caveats = format_caveats(run.manifest for run in study.runs)
    attack_table, *model_tables = _build_attack_tables(study)
    sections: list[Section] = [_build_auc_table(tables.results)] if tables.results else []
    sections += [attack_table, Note(_format_warnings(tables) + caveats), *model_tables]
    if tables.results:
        sections += _build_paired_protocol_sections(study)
        sections += _build_paper_protocol_sections(tables)
    return drop_empty_sections(sections)


def _describe_attacked_images(study: DetectionStudy) -> str:
    rows, image_count = study.tables.attacks, study.runs[0].manifest["data"]["images"]
    first_row = rows[0]
    sentences = [
        f"{first_row.model} classifies {first_row.attacked} of {first_row.images} images correctly "
        f"({first_row.clean_accuracy:.1f}%). Only those are attacked."
    ]
    if skipped_count := image_count - first_row.images:
        sentences.append(f"No detector needs attacks on the other {skipped_count} images.")
    transferred = {row.attack for row in rows if row.source}
    if transferred and (others := [name for name in study.budgets if name not in transferred]):
        sentences.append(f"Minimum-norm attacks are not run from sources: {', '.join(others)}.")
    return " ".join(sentences)


def _build_attack_tables(study: DetectionStudy) -> list[Table]:
    rows = study.tables.attacks
    header = ["attack", "success, % of attacked", "median L2", "L-inf", "gradients", "seconds"]
    body = [
        [
            f"{_format_attack(row)}!" if row.dead_gradients else _format_attack(row),
            _format_field(row, "success_rate_correct"),
            format_number(row.median_l2, ".3f"),
            f"{row.linf_levels}/255",
            format_number(row.gradients),
            format_number(row.seconds),
        ]
        for row in rows
        if row.model == rows[0].model
    ]
    footnote = _describe_attacked_images(study)
    tables = [Table("Attacks", [header, *body], 1, footnote=footnote, is_summary=True)]
    if len({row.model for row in rows}) > 1:
        white_box_models = {row.model for row in rows if row.white_box and not row.source}
        tables.append(
            _build_pivot_table(
                "Accuracy under attack, % (clean accuracy)",
                rows,
                lambda row: (
                    f"{row.accuracy:.1f} ({row.clean_accuracy:.1f})"
                    + "*" * (row.white_box and bool(row.source))
                ),
                lambda row: f"{row.model}*" if row.model in white_box_models else row.model,
            )
        )
    return tables


def _build_auc_table(rows: list[DetectorRow], field_name: str = "auc") -> Table:
    """Return the AUC `field_name` of `rows`, with each attack's best detector marked."""
    condition = "" if field_name == "auc" else " with that attack held out from fitting"
    table = _build_pivot_table(
        f"AUC{condition}, % [95% interval]", rows, lambda row: _format_field(row, field_name)
    )
    for column in zip(*table.rows[1:], strict=True):
        mark_best(column)
    pair_counts = dict.fromkeys(f"{_format_attack(row)} {row.pairs}" for row in rows)
    footnote = f"Pairs of test images: {', '.join(pair_counts)}."
    return table._replace(footnote=footnote, is_summary=not condition, is_heat_map=True)


def _build_paired_protocol_sections(study: DetectionStudy) -> list[Section]:
    rows = study.rows
    detector_rows = list({row.detector: row for row in rows}.values())
    supervised_detectors = {row.detector for row in rows if row.auc_unseen not in (None, row.auc)}
    supervised_rows = [row for row in rows if row.detector in supervised_detectors]
    return [
        Heading(f"Default protocol, on {rows[0].test_images} test images"),
        _build_auc_table(supervised_rows, "auc_unseen"),
        _build_pivot_table(
            "True positive rate at a 5% / 1% false positive rate (equal-norm noise flagged at 5%)",
            rows,
            lambda row: "{} / {} ({})".format(
                *map(format_number, (row.tpr_at_5_fpr, row.tpr_at_1_fpr, row.noise_flagged))
            ),
        ),
        _build_adaptive_attack_table(detector_rows),
        _build_transfer_table(study),
        _build_clean_image_table(detector_rows),
        _build_control_table(detector_rows),
    ]


def _build_transfer_table(study: DetectionStudy) -> Table:
    header = ["", "source", "attack", "eps", "successful", "flagged at 5%", "at 1%"]
    body = [
        [
            *(row.detector, row.source, row.attack, budget.text, str(row.pairs)),
            *(_format_field(row, name) for name in ("tpr_at_5_fpr", "tpr_at_1_fpr")),
        ]
        for row in study.rows
        if row.source and (budget := study.budgets[row.attack])
    ]
    title = "Successful transferred images flagged at each false positive rate, % [95% interval]"
    return Table(title, [header, *body], 3, is_summary=True)


def _build_control_table(rows: list[DetectorRow]) -> Table:
    fields = {name.replace("_", " "): f"{name}_flagged" for name in CONTROL_NAMES}
    body = [[row.detector, *(_format_field(row, name) for name in fields.values())] for row in rows]
    title = "Benign controls flagged at a nominal false positive rate of 5%, % [95% interval]"
    return Table(title, [["", *fields], *body], 1, is_summary=True)


def _build_clean_image_table(rows: list[DetectorRow]) -> Table:
    fields = {
        "flagged at 5%": "false_alarms_at_5",
        "at 1%": "false_alarms_at_1",
        "accuracy": "clean_accuracy",
        "after rejection at 5%": "clean_accuracy_after_rejection",
    }
    get_rates = attrgetter(*fields.values())
    body = [[row.detector, *map(format_number, get_rates(row))] for row in rows]
    title = "Clean images at each nominal false positive rate, %"
    return Table(title, [["", *fields], *body], key_column_count=1)


def _build_adaptive_attack_table(rows: list[DetectorRow]) -> Table:
    header = ["", "misclassified and not flagged at 5% [95% interval]", "images", "eps"]
    body = [
        [
            row.detector,
            _format_field(row, "adaptive_success"),
            str(row.adaptive_images),
            BudgetSpec("linf", row.adaptive_eps or 0).text,
        ]
        for row in rows
        if row.adaptive_images
    ]
    return Table("Adaptive attack on each detector, %", [header, *body], 1, is_summary=True)


def _build_paper_protocol_sections(tables: DetectionTables) -> list[Section]:
    set_sizes = ", ".join(
        f"{_format_attack(row)} {row.set_crc}"
        for row in tables.paper
        if row.detector == tables.paper[0].detector and row.top_k is None
    )
    footnote = f"Correctly classified images on which the attack failed (SETcrc): {set_sizes}."
    verifier = tables.decisions[0].detector if tables.decisions else None
    return [
        Heading("The verifier paper's protocol"),
        _build_pivot_table(
            "AUC against SETcrc (against all correctly classified images)",
            tables.paper,
            lambda row: f"{format_number(row.auc)} ({format_number(row.auc_all_correct)})",
            lambda row: f"{row.detector} top-{row.top_k}" if row.top_k else row.detector,
        )._replace(footnote=footnote),
        _build_pivot_table(
            f"{verifier}: k of minimum cost, decision accuracy in % (clean images flagged)",
            [row for row in tables.decisions if row.detector == verifier],
            lambda row: (
                f"{row.k}: {format_number(row.accuracy)} ({format_number(row.clean_flagged)})"
            ),
            attrgetter("application"),
        ),
    ]


def _format_warnings(tables: DetectionTables) -> list[str]:
    rows = tables.results
    lines = [
        f"! {_format_attack(row)}: zero or non-finite gradient on {row.dead_gradients} images. "
        "Attack failure on those images is not robustness."
        for row in tables.attacks
        if row.dead_gradients and row.model == tables.attacks[0].model
    ]
    lines += dict.fromkeys(
        f"! {row.source} shares weights with the classifier, so its attacks are white-box."
        for row in tables.attacks
        if row.source and row.white_box and row.model == tables.attacks[0].model
    )
    if attacks := ", ".join(
        dict.fromkeys(_format_attack(row) for row in rows if row.pairs < MIN_PAIR_COUNT)
    ):
        lines.append(f"Few pairs for {attacks}: use more images or a larger eps.")
    if unfitted := dict.fromkeys(row.detector for row in rows if row.threshold_at_5 is None):
        lines.append(f"Not fitted, as no attack succeeded on the fit split: {', '.join(unfitted)}.")
    if rows and (image_count := rows[0].calibration_images) < MIN_CALIBRATION_COUNT_AT_1:
        rates = "1%" if image_count >= MIN_CALIBRATION_COUNT_AT_5 else "5% or 1%"
        lines.append(
            f"{image_count} calibration images are too few to bound the false positive rate "
            f"at {rates}."
        )
    return lines


def _build_pivot_table(
    title: str,
    rows: Sequence[Any],
    format_value: Callable[[Any], str],
    format_label: Callable[[Any], str] = attrgetter("detector"),
) -> Table:
    """Return a table with a line per distinct `format_label(row)` and a column per attack."""
    values_by_label: dict[str, list[str]] = {}
    for row in rows:
        values_by_label.setdefault(format_label(row), []).append(format_value(row))
    header = ["", *dict.fromkeys(map(_format_attack, rows))]
    body = [[label, *values] for label, values in values_by_label.items()]
    return Table(title, [header, *body], key_column_count=1)


def _format_attack(row: Any) -> str:
    return format_attack_label(row.attack, row.source)


def _format_field(row: Any, field_name: str) -> str:
    return format_estimate(get_estimate(row, field_name))
