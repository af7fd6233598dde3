"""`spillover screen`."""

from pathlib import Path

from bench.config.schema import ScreenConfig
from bench.jobs.common import validate_output_directory
from bench.models.screen import Screen
from bench.pipeline.devices import choose_device
from bench.pipeline.progress import create_progress_bar
from bench.pipeline.provenance import describe_environment
from bench.reporting.run_result import ScreenResult
from bench.results.screening import ScreenRow
from bench.storage.csv_codec import encode_csv
from bench.storage.store import RunStore
from datamodules.datasets import list_data


def run_screen(config: ScreenConfig) -> ScreenResult:
    """Apply the saved `config.detector` to `config.data`, and write a row per image."""
    device = choose_device(config.accelerator)
    store = RunStore(Path(config.out).expanduser(), "screen")
    validate_output_directory(config.out, config.data)
    items = list_data(config.data).items[: config.limit]
    screen = Screen(
        config.detector,
        config.use,
        false_alarms=config.false_alarms,
        top_k=config.top_k,
        application=config.application,
        classifier=config.classifier,
        code=config.code,
        device=device,
    )
    store.check_locking()
    rows = []
    with create_progress_bar("screen", len(items)) as progress_bar:
        for item, result in zip(items, screen.stream(item.source for item in items), strict=True):
            rows.append(ScreenRow(item.name, **vars(result)))
            progress_bar.update()
    manifest = describe_environment(config, device) | {"detector": screen.name}
    store.publish({"results.csv": encode_csv(rows, ScreenRow, exact=True)}, manifest)
    return ScreenResult(store.output_directory, store.published)
