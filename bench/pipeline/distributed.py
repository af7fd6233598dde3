"""Collective operations between the ranks of a job.

Ranks exchange only small objects. Images and arrays are shared through the run directory.
"""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist

from bench.common.errors import ConfigError
from bench.storage.layout import get_lock_path
from bench.storage.store import RunStore


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. All ranks must call the same methods in the same order."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    node_count: int = 1
    environment: Any = None  # Lightning's ClusterEnvironment.
    group: Any = None  # The Gloo process group.

    @property
    def is_global_zero(self) -> bool:
        return self.rank == 0

    def all_gather[T](self, value: T) -> list[T]:
        """Return the `value` of each rank, ordered by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def barrier(self) -> None:
        """Block until all ranks have called this."""
        self.all_gather(None)

    def broadcast[T](self, value: T) -> T:
        """Return the `value` of rank 0."""
        return cast(T, self.all_gather(value if self.is_global_zero else None)[0])

    def all_gather_dict[T](self, entries: dict[Any, T]) -> dict[Any, T]:
        """Return the union of the `entries` of all ranks."""
        return {key: value for shard in self.all_gather(entries) for key, value in shard.items()}

    @contextmanager
    def rank_zero_first(self) -> Iterator[None]:
        """Run the block on rank 0 first, so that a download or an error occurs only once."""
        if not self.is_global_zero:
            self.barrier()
        yield
        if self.is_global_zero:
            self.barrier()

    def run_with_locks(
        self, store: RunStore, tasks: Sequence[tuple[str, Callable[[], object]]]
    ) -> None:
        """Run each (lock name, function) of `tasks` on all ranks while rank 0 holds that lock.

        Tasks whose lock a concurrent run holds are deferred.
        """
        pending = list(tasks)
        while pending:
            with ExitStack() as stack:
                index = 0
                if self.is_global_zero:
                    lock_names = [name for name, _ in pending]
                    index = stack.enter_context(store.acquire_any_lock(*lock_names))
                _, run_task = pending.pop(self.broadcast(index))
                run_task()

    def validate_rank_consistency(self, store: RunStore, plan_key: Any) -> None:
        """Raise ConfigError on rank 0 unless all ranks share `plan_key` and the run directory."""
        if self.world_size == 1:
            return
        directory, marker = store.output_directory, get_lock_path(uuid.uuid4().hex)
        store.write(marker, "")
        markers, plan_keys = zip(*self.all_gather((marker, plan_key)), strict=True)
        is_shared = all(self.all_gather(all((directory / name).exists() for name in markers)))
        (directory / marker).unlink()
        if self.is_global_zero and not is_shared:
            raise ConfigError(f"out={directory} must be a directory that all nodes share.")
        differing_ranks = [rank for rank, key in enumerate(plan_keys) if key != plan_key]
        if self.is_global_zero and differing_ranks:
            raise ConfigError(
                f"Ranks {differing_ranks} differ from rank 0 in their settings, images or weights, "
                "or in what precision=auto selects on their hardware."
            )
        self.barrier()
