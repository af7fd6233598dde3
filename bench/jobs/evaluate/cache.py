"""An evaluation's per-image results and adversarial images in the run store."""

import io
import math
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from attacks.core.images import to_float
from attacks.evaluation.evaluator import CLEAN_STAGE
from bench.common.digests import compute_file_digest
from bench.jobs.evaluate.plan import Evaluation
from bench.pipeline.audit import check_budget
from bench.pipeline.distributed import DistributedContext
from bench.pipeline.image_cache import write_png
from bench.pipeline.inputs import JobInputs
from bench.results.records import EvaluationRecord
from bench.storage.files import compute_content_key, compute_sha256
from bench.storage.layout import sanitize_filename
from bench.storage.store import RunStore
from defenses.constants import ABSTAIN

if TYPE_CHECKING:
    from bench.jobs.evaluate.module import EvaluationOutput

RESULT_TABLE = "evaluated"


class StoredImage(TypedDict):
    """The results for one image."""

    columns: list[dict[str, Any]]  # Fields of `EvaluationRecord`, by ascending budget.
    digests: dict[str, str]  # The SHA-256 of each of its files, by path.


class EvaluationCache:
    """The results of `evaluation` in `store`, addressed by index in `inputs.samples`.

    `labels` are class indices of the evaluated model, or ABSTAIN for an unlabeled image on which
    it abstains. Such an image is not attacked.
    """

    def __init__(
        self, store: RunStore, evaluation: Evaluation, inputs: JobInputs, labels: list[int]
    ) -> None:
        self.evaluation, self.inputs, self.labels = evaluation, inputs, labels
        self.entries: dict[int, StoredImage] = {}
        self._store = store
        self._key = evaluation.key

    @property
    def missing(self) -> list[int]:
        """The indices of the samples that remain to be attacked."""
        labels = enumerate(self.labels)
        return [index for index, label in labels if label != ABSTAIN and index not in self.entries]

    def load_entries(self, distributed: DistributedContext) -> None:
        """Load the stored results of the missing samples, unless one of their files is damaged."""
        found = {}
        if distributed.is_global_zero:
            table = self._store.get_table(RESULT_TABLE, self._key, refresh=True)
            for index in self.missing:
                entry = table.get(self._compute_entry_key(index))
                if entry and all(map(self._is_intact, entry["digests"].items())):
                    found[index] = entry
        self.entries |= distributed.broadcast(found)

    def write_batch(self, indices: Sequence[int], output: "EvaluationOutput") -> None:
        """Store `output`, whose rows are the samples at `indices`."""
        entries = {index: StoredImage(columns=[], digests={}) for index in indices}
        for result in output.results:
            total_passes = max(1, int(result.forward_passes.sum()))
            for row, (index, entry) in enumerate(entries.items()):
                stage, pass_count = result.stages[row], int(result.forward_passes[row])
                columns = {
                    "clean_prediction": int(result.clean_predictions[row]),
                    "adversarial_prediction": int(result.predictions[row]),
                    "fooled_8bit": bool(result.is_broken_8bit[row]),
                    "forward_passes": pass_count,
                    "gradients": int(result.gradients[row]),
                    "seconds": round(result.seconds * pass_count / total_passes, 6),
                    "flags": " ".join(result.flags[row]),
                }
                if result.is_broken[row] and stage != CLEAN_STAGE:
                    images = (
                        result.adversarial[row],
                        result.adversarial_8bit[row],
                        output.clean[row],
                    )
                    files = self._write_images(index, entry, result.eps, *(x.cpu() for x in images))
                    columns |= {"attack": stage, **files}
                entry["columns"].append(columns)
        keyed_entries = {self._compute_entry_key(index): entry for index, entry in entries.items()}
        self._store.add(RESULT_TABLE, self._key, keyed_entries)
        self.entries |= entries

    def iter_records(self) -> Iterator[EvaluationRecord]:
        """Yield a record for each budget and sample. No sample may be missing."""
        config, model = self.evaluation.config, self.evaluation.model
        abstention = {"clean_prediction": ABSTAIN, "adversarial_prediction": ABSTAIN}
        for budget_index, eps in enumerate(config.eps_values):
            for index, sample in enumerate(self.inputs.samples):
                label = self.labels[index]
                columns: dict[str, Any] = abstention
                if label != ABSTAIN:
                    columns = self.entries[index]["columns"][budget_index]
                yield EvaluationRecord(
                    model=model.name,
                    norm=config.norm,
                    eps=eps,
                    protocol=config.protocol,
                    image=sample.name,
                    label=label,
                    labelled=self.inputs.listing.is_labeled,
                    **columns,
                )

    def _write_images(
        self,
        index: int,
        entry: StoredImage,
        eps: float,
        adversarial: Tensor,
        rounded: Tensor,
        clean: Tensor,
    ) -> dict[str, Any]:
        """Store the float image `adversarial` and its uint8 form `rounded`, add their digests to
        `entry`, and return the record's `file` and `distance`. All images are (C, H, W)."""
        norm, buffer = self.evaluation.config.norm, io.BytesIO()
        np.save(buffer, adversarial.contiguous().numpy(), allow_pickle=False)
        # Named by content, so that budgets share a file, and another data set overwrites none.
        suffix = compute_sha256(buffer.getvalue() + rounded.numpy().tobytes())[:8]
        directory = f"images/{sanitize_filename(self.evaluation.model.name)}_{self._key}"
        stem = f"{directory}/{PurePosixPath(self.inputs.png_names[index]).with_suffix('')}_{suffix}"
        png_name, digests = f"{stem}.png", entry["digests"]
        if png_name not in digests:
            self._store.write(f"{stem}.npy", buffer.getvalue())
            digests[f"{stem}.npy"] = compute_sha256(buffer.getvalue())
            digests[png_name], stored = write_png(self._store, png_name, rounded.expand(3, -1, -1))
            check_budget(png_name, stored[: len(clean)], clean, eps, norm)
        perturbation = adversarial.double() - to_float(clean).double()
        distance = torch.linalg.vector_norm(perturbation, 2 if norm == "l2" else math.inf)
        return {"file": png_name, "distance": float(distance)}

    def _is_intact(self, name_and_digest: tuple[str, str]) -> bool:
        path = self._store.output_directory / name_and_digest[0]
        return path.is_file() and compute_file_digest(path) == name_and_digest[1]

    def _compute_entry_key(self, index: int) -> str:
        name, sample = self.inputs.png_names[index], self.inputs.samples[index]
        return compute_content_key([name, sample.id, self.labels[index]])
