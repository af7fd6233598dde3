"""The W&B metrics of a transfer cell."""

from dataclasses import asdict

from bench.results.transfer import TransferRow

VICTIM_COLUMN_PREFIXES = ("clean_accuracy", "success_rate", "svd_gain", "abstention_rate")
CELL_COLUMNS = (
    "images",
    "ssim",
    "psnr",
    "lpips",
    "gradients",
    "seconds",
    "dead_gradients",
    "over_budget",
    "missing_files",
)


def get_cell_metrics(rows: list[TransferRow]) -> dict[str, float]:
    """Return the metrics of the `rows` of one cell. A victim's are keyed as `COLUMN/VICTIM`."""
    metrics = {}
    for row in rows:
        for column, value in asdict(row).items():
            if column.startswith(VICTIM_COLUMN_PREFIXES):
                metrics[f"{column}/{row.victim}"] = value
            elif column in CELL_COLUMNS:
                metrics[column] = value
    return {key: value for key, value in metrics.items() if value is not None}
