"""The writer's GPU branch, forced on a CPU: it stores a batch while the next one is attacked."""

import shutil
import signal
import threading

import pytest

from bench.common.errors import ConfigError
from bench.pipeline import image_cache, writers
from bench.pipeline.attack_module import AttackModule
from bench.pipeline.image_cache import CellImageCache
from datamodules.samples import Sample


def force_overlap(monkeypatch):
    monkeypatch.setattr(writers, "is_accelerator", lambda device: True)


def call_before_attack_step(monkeypatch, batch_index, function):
    predict_step = AttackModule.predict_step

    def patched_step(module, batch, batch_idx):
        if batch_idx == batch_index:
            function()
        return predict_step(module, batch, batch_idx)

    monkeypatch.setattr(AttackModule, "predict_step", patched_step)


def test_writer_on_accelerator_stores_batch_during_next_attack(work, monkeypatch):
    (expected,) = work.run("batch_size=4")
    shutil.rmtree(work.out)
    second_batch_started, has_overlapped = threading.Event(), []
    write_image = CellImageCache.write_image

    def write_after_second_batch_starts(*arguments):
        has_overlapped.append(second_batch_started.wait(5))
        return write_image(*arguments)

    force_overlap(monkeypatch)
    call_before_attack_step(monkeypatch, 1, second_batch_started.set)
    monkeypatch.setattr(CellImageCache, "write_image", write_after_second_batch_starts)
    (row,) = work.run("batch_size=4")
    assert has_overlapped == [True] * 10
    assert row | {"seconds": 0} == expected | {"seconds": 0}


@pytest.mark.parametrize(("overlaps", "remaining_count"), [(False, 2), (True, 6)])
def test_writer_keeps_recorded_batches_on_sigterm(work, monkeypatch, overlaps, remaining_count):
    """The third batch, of 2 images, is interrupted. With overlap, the second is lost too."""
    with monkeypatch.context() as patch:
        if overlaps:
            force_overlap(patch)
        call_before_attack_step(patch, 2, lambda: signal.raise_signal(signal.SIGTERM))
        threads_before = set(threading.enumerate())
        with pytest.raises(SystemExit) as exit_info:
            work.run("batch_size=4")
    assert exit_info.value.code == 128 + signal.SIGTERM
    assert all(thread.daemon for thread in set(threading.enumerate()) - threads_before)
    assert (work.run()[0]["success_rate"], work.attacked_count) == ("60.0", remaining_count)


def test_writer_on_accelerator_raises_audit_error_of_thread(work, monkeypatch):
    def fail_audit(name, *_):
        raise ConfigError(f"{name} exceeds eps.")

    force_overlap(monkeypatch)
    monkeypatch.setattr(writers, "check_budget", fail_audit)
    assert "20.png exceeds eps" in work.run(status=2)
    assert not list(work.out.glob("store/crafted/*/*.json"))


def test_writer_raises_if_file_decodes_to_other_pixels(work, monkeypatch):
    """SSIM is computed before the file is written, so the two must have the same pixels."""
    read_image = image_cache.read_image
    monkeypatch.setattr(image_cache, "read_image", lambda path: read_image(path) - 1)
    assert "20.png does not decode to the pixels" in work.run(status=2)


def test_predict_loop_decodes_next_batch_during_attack(work, monkeypatch):
    attack_started, second_batch_read = threading.Event(), threading.Event()
    read, has_overlapped = Sample.read, []
    create_module = AttackModule.__init__

    def read_during_attack(sample):
        if sample.name == "85.png":  # In the second batch.
            has_overlapped.append(attack_started.wait(5))
            second_batch_read.set()
        return read(sample)

    def create_module_and_patch_read(*arguments):
        create_module(*arguments)
        monkeypatch.setattr(Sample, "read", read_during_attack)

    def wait_for_second_batch():
        attack_started.set()
        has_overlapped.append(second_batch_read.wait(5))

    monkeypatch.setattr(AttackModule, "__init__", create_module_and_patch_read)
    call_before_attack_step(monkeypatch, 0, wait_for_second_batch)
    work.run("batch_size=4")
    assert has_overlapped[:2] == [True, True]
