"""The gradient engine: (image, view) rows through the model, in chunks of bounded size."""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attacks.core.counter_rng import RandomKeys
from attacks.core.images import Size, get_image_size, to_device_tensor
from attacks.core.rng import RandomStream
from attacks.core.rows import Rows
from attacks.rules.base import Step
from attacks.views.base import SlotBatch, View
from attacks.views.partners import Partners
from bench.common.arrays import Array
from bench.common.type_id import get_type_id

# From transformed rows (N, C, H, W) and the rows' (N, ...) context, such as their labels.
RowFunction = Callable[[Tensor, Tensor], Tensor]
ChunkFunction = Callable[[Tensor, Tensor, Rows], Tensor]

ROW_COUNTS_PER_CHUNK_SIZE = 8  # With padding, a chunk has one of this many row counts.


class _Chunk(NamedTuple):
    rows: Rows
    transforms: list[tuple[View, SlotBatch]]

    def apply_views(self, rows: Tensor) -> Tensor:
        for view, slots in self.transforms:
            rows = view.transform_chunk(rows, slots)
        return rows


class GradientEngine:
    """Computes the gradients of one batch of images, and records those that are invalid.

    A step reads no value back from the device, and its operator count depends on the number of
    chunks, not of rows.

    Args:
        get_streams: Returns the stream of each image, for views that draw per row.
        pads_chunks: Whether to round row counts up, since each new shape costs a GPU a search for
            kernels, and a compiled model a compilation.
    """

    def __init__(
        self,
        labels: Tensor,
        get_streams: Callable[[], Sequence[RandomStream]],
        partners: Partners | None,
        chunk_size: int,
        pads_chunks: bool = False,
    ) -> None:
        self._labels = np.array(labels.tolist())
        self._get_streams = get_streams
        self._partners = partners
        self._chunk_size = chunk_size
        self._pads_chunks = pads_chunks
        self.row_count = Fraction()  # A row through one of K members counts as 1 / K.
        self._invalid_masks: list[Tensor] = []

    def compute_invalid_gradient_mask(self) -> Tensor:
        """Return the (N,) mask of images whose gradient was zero or not finite at some step."""
        return torch.stack(self._invalid_masks).any(0).flatten()

    def compute_gradient(
        self,
        differentiate: ChunkFunction,
        context: Tensor,
        x: Tensor,
        step: Step,
        transforms_context: bool = False,
    ) -> Tensor:
        """Return the gradient at `x` (N, C, H, W), averaged over the views of `step`.

        An image's gradient is set to zero if it is not finite.

        Args:
            differentiate: Returns the gradient with respect to the transformed rows.
            context: One entry per image.
            transforms_context: Whether `context` holds images, which get the same draws as `x`.
        """

        def compute_chunk_gradient(chunk: _Chunk) -> Tensor:
            rows, row_context = chunk.rows.select(x), chunk.rows.select(context)
            if not chunk.transforms:
                return differentiate(rows, row_context, chunk.rows)
            rows = rows.detach().requires_grad_()
            views = chunk.apply_views(rows)
            if transforms_context:
                row_context = chunk.apply_views(row_context)
            view_gradient = differentiate(views, row_context, chunk.rows)
            return torch.autograd.grad(views, rows, view_gradient)[0]

        total = self._average_over_views(compute_chunk_gradient, x, step)
        max_magnitude = total.abs().amax((1, 2, 3), keepdim=True)
        is_invalid = (max_magnitude / max_magnitude).isnan()  # Zero, infinite or NaN.
        self._invalid_masks.append(is_invalid)
        return total.masked_fill(is_invalid, 0)

    def compute_mean(
        self, measure: ChunkFunction, context: Tensor, x: Tensor, step: Step
    ) -> Tensor:
        """Return the (N, ...) mean of `measure` over the views of `step` applied to `x`. Each
        row counts as one gradient evaluation."""

        def measure_chunk(chunk: _Chunk) -> Tensor:
            rows = chunk.rows
            return measure(chunk.apply_views(rows.select(x)), rows.select(context), rows)

        return self._average_over_views(measure_chunk, x, step)

    def _average_over_views(
        self, measure: Callable[[_Chunk], Tensor], x: Tensor, step: Step
    ) -> Tensor:
        copy_count, chunk_size = math.prod(view.copies for view in step.views), self._chunk_size
        member_count = step.ensemble.member_count if step.ensemble and step.member else 1
        self.row_count += Fraction(copy_count * len(x), member_count)
        if not step.views:
            results = [measure(_Chunk(rows, [])) for rows in _split_batch(len(x), chunk_size, step)]
            return results[0] if len(results) == 1 else torch.cat(results)
        total = None
        for chunk in self._iter_chunks(x, step, copy_count):
            values = measure(chunk)
            if total is None:
                total = values.new_zeros(len(x), *values.shape[1:])
            chunk.rows.accumulate(total, values)
        assert total is not None
        return total.div_(copy_count) if copy_count > 1 else total

    def _iter_chunks(self, x: Tensor, step: Step, copy_count: int) -> Iterator[_Chunk]:
        total_count = len(x) * copy_count
        shape = len(x), *(view.copies for view in step.views)
        indices = np.unravel_index(np.arange(total_count), shape)
        slots = self._create_slots(step, indices)
        chunk_size = min(self._chunk_size, total_count)
        multiple = math.ceil(chunk_size / ROW_COUNTS_PER_CHUNK_SIZE) if self._pads_chunks else 1
        for group in _group_rows_by_size(get_image_size(x), step.views, slots):
            for start in range(0, len(group), chunk_size):
                rows = group[start : start + chunk_size]
                padded = np.resize(rows, min(len(rows) + -len(rows) % multiple, chunk_size))
                transforms = [
                    (view, view_slots.select_rows(padded))
                    for view, view_slots in zip(step.views, slots, strict=True)
                ]
                images, get_keys = indices[0][padded], partial(slots[-1].keys.__getitem__, padded)
                device_indices = to_device_tensor(images, x.device)
                yield _Chunk(Rows(images, device_indices, len(rows), get_keys, []), transforms)

    def _create_slots(self, step: Step, indices: tuple[Array, ...]) -> list[SlotBatch]:
        """Return each view's slots. `indices` holds each row's image, then its copy per view."""
        image_indices, *copy_indices = indices
        type_ids = [get_type_id(view) for view in step.views]

        def create_stream(view_count: int, row: int) -> RandomStream:
            stream = self._get_streams()[image_indices[row]].child(*step.key)
            for type_id, copies in zip(type_ids[:view_count], copy_indices, strict=False):
                stream = stream.child(type_id, int(copies[row]))
            return stream

        keys, labels, slots = step.keys[image_indices], self._labels[image_indices], []
        for count, (type_id, copies) in enumerate(zip(type_ids, copy_indices, strict=True), 1):
            keys, streams = keys.child(type_id, copies), partial(create_stream, count)
            slots.append(SlotBatch(keys, copies, labels, step.eps, self._partners, streams))
        return slots


def differentiate_score(
    score: RowFunction, rows: Tensor, context: Tensor, tracked: Sequence[Tensor] = ()
) -> Tensor:
    """Return the gradient of the scalar `score(rows, context)` with respect to `rows`, and set
    the `grad` of each leaf in `tracked`, to which `score` may append."""
    rows = rows.detach().requires_grad_()
    value = score(rows, context)
    gradient, *others = torch.autograd.grad(value, [rows, *tracked], allow_unused=bool(tracked))
    for leaf, leaf_gradient in zip(tracked, others, strict=True):
        leaf.grad = leaf_gradient
    return gradient


def _split_batch(image_count: int, chunk_size: int, step: Step) -> Iterator[Rows]:
    """Yield the chunks of a `step` without views, which has one row per image."""

    def get_keys(images: slice) -> RandomKeys:
        return step.keys[images]

    for start in range(0, image_count, chunk_size):
        images = slice(start, start + chunk_size)
        indices = np.arange(image_count)[images]
        yield Rows(indices, images, len(indices), partial(get_keys, images), [])


def _group_rows_by_size(size: Size, views: Sequence[View], slots: list[SlotBatch]) -> list[Array]:
    """Return the indices of the rows that have the same size after each of `views`."""
    groups = [(size, np.arange(len(slots[0].keys)))]
    for view, view_slots in zip(views, slots, strict=True):
        # Sorted, so that an image's rows are summed in one order whatever other images drew.
        groups = [
            (output_size, rows[subset])
            for input_size, rows in groups
            for output_size, subset in sorted(
                view.group_rows_by_size(input_size, view_slots.select_rows(rows)).items()
            )
            if len(subset)
        ]
    return [rows for _, rows in groups]
