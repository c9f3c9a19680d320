"""Supplying the batches of a `TrainBatchDataset` in step order, from worker processes or from this one."""

import time
import traceback
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from xraydet.data.batch_dataset import TrainBatchDataset
from xraydet.data.hard_negatives import HardNegativePool
from xraydet.data.transforms.device import DeferredBatch, DeviceAugmenter
from xraydet.data.workers import get_worker_context, hide_main_script, initialize_worker
from xraydet.errors import UserError
from xraydet.structures import Batch


class TrainLoader:
    """Supplies the batch of each step, from workers that last for the whole run. Call `close` to end them.

    Args:
        dataset: The batches.
        device: The training device. Batches for a GPU are in pinned memory.
        workers: The number of worker processes; 0 makes the batches in this process.
        device_augmenter: Renders the batches of a dataset with `augment_on_device`.

    Attributes:
        wait_seconds: The total time spent waiting for batches, except for waits after which the GPU still had work.
    """

    def __init__(
        self,
        dataset: TrainBatchDataset,
        device: torch.device,
        *,
        workers: int,
        device_augmenter: DeviceAugmenter | None = None,
    ) -> None:
        self.dataset = dataset
        self.device = device
        self.workers = workers
        self.device_augmenter = device_augmenter
        self.wait_seconds = 0.0
        self._batches: Generator[Any, None, None] | None = None
        self._next_step = 0

    def fetch_batch(self, step: int, time_budget_fraction: float = 0.0) -> Batch:
        """Return the batch of the 0-based `step`. Any step but the next one restarts the workers.

        Args:
            step: The index into the dataset.
            time_budget_fraction: The used fraction of the time budget. It applies to batches not yet prefetched.
        """
        start_time = time.perf_counter()
        is_cuda = self.device.type == "cuda"
        self.dataset.time_budget_fraction = time_budget_fraction
        if self._batches is None or step != self._next_step:
            self.close()
            pin_memory = is_cuda and not self.device_augmenter
            self._batches = iterate_train_batches(self.dataset, step, workers=self.workers, pin_memory=pin_memory)
        batch = next(self._batches)
        self._next_step = step + 1
        if not is_cuda or torch.cuda.current_stream(self.device).query():  # before rendering queues more work
            self.wait_seconds += time.perf_counter() - start_time
        return self._complete_batch(batch)

    def build_batch(self, step: int) -> Batch:
        """Return the batch of any 0-based `step`. It is built in this process, so the workers are not restarted."""
        return self._complete_batch(self.dataset[step])

    def set_hard_negatives(self, pool: HardNegativePool) -> None:
        """Use `pool` from the next batch on. This discards the prefetched batches, and keeps the workers."""
        self.dataset.hard_negatives = pool

    def close(self) -> None:
        """End the workers. The next `fetch_batch` starts new ones."""
        if self._batches is not None:
            self._batches.close()
            self._batches = None

    def _complete_batch(self, batch: Batch | DeferredBatch) -> Batch:
        """Render `batch` if the dataset has deferred that."""
        if isinstance(batch, Batch):
            return batch
        assert self.device_augmenter
        return self.device_augmenter.augment_batch(batch)


def iterate_train_batches(
    dataset: TrainBatchDataset,
    first_step: int,
    *,
    workers: int,
    pin_memory: bool = False,
) -> Generator[Any, None, None]:
    """Yield the batches from `first_step` to the end of the run. Closing the generator ends the workers.

    Args:
        dataset: The batches. A new `time_budget_fraction` applies to those that are not yet prefetched, and new
            `hard_negatives` apply from the next one on.
        first_step: The 0-based step of the first batch.
        workers: The number of worker processes.
        pin_memory: Whether to return batches in pinned memory.
    """
    context = get_worker_context() if workers else None
    sampler = _RequestSampler(dataset, first_step, workers)
    loader = DataLoader(
        _RequestHandler(dataset),
        batch_size=None,
        sampler=sampler,
        num_workers=workers,
        collate_fn=_return_unchanged,  # the default would convert arrays to tensors
        pin_memory=pin_memory,
        worker_init_fn=initialize_worker,
        multiprocessing_context=context,
        generator=torch.Generator(),  # otherwise starting the loader would advance the global RNG
        persistent_workers=workers > 0,
    )
    starts_interpreters = context is not None and context.get_start_method() != "fork"
    try:
        with hide_main_script(dataset.transform_pipeline) if starts_interpreters else nullcontext():
            batches = iter(loader)
        hard_negatives = dataset.hard_negatives
        for step in range(first_step, len(dataset)):
            if dataset.hard_negatives is not hard_negatives:
                hard_negatives = dataset.hard_negatives
                sampler.first_step = step
                batches = iter(loader)  # discards the prefetched batches
            batch = next(batches)
            if isinstance(batch, UserError):
                raise batch
            yield batch
    except BaseException as error:
        # DataLoader ends its workers when its iterator is released, and the frames of a traceback would keep that
        # alive. The workers ignore the SIGTERM that Python sends them at exit, so the process would hang.
        traceback.clear_frames(error.__traceback__)
        loader = batches = None  # type: ignore[assignment]
        raise


class _Request(NamedTuple):
    """What a worker needs to make one batch. `hard_negatives` is None if they are those of its previous request."""

    step: int
    time_budget_fraction: float
    hard_negatives: HardNegativePool | None


class _RequestSampler:
    """The requests from `first_step` on. DataLoader assigns them to the workers in turn, so each gets the pool once."""

    def __init__(self, dataset: TrainBatchDataset, first_step: int, workers: int) -> None:
        self.dataset = dataset
        self.first_step = first_step
        self.workers = workers

    def __iter__(self) -> Iterator[_Request]:
        for index, step in enumerate(range(self.first_step, len(self.dataset))):
            hard_negatives = self.dataset.hard_negatives if index < self.workers else None
            yield _Request(step, self.dataset.time_budget_fraction, hard_negatives)


class _RequestHandler(torch.utils.data.Dataset[Batch | DeferredBatch | UserError]):
    """Makes batches. It returns a UserError as a value, since DataLoader would put a traceback into its message."""

    def __init__(self, dataset: TrainBatchDataset) -> None:
        self.dataset = dataset

    def __getitem__(self, request: _Request) -> Batch | DeferredBatch | UserError:
        self.dataset.time_budget_fraction = request.time_budget_fraction
        if request.hard_negatives is not None:
            self.dataset.hard_negatives = request.hard_negatives
        try:
            return self.dataset[request.step]
        except UserError as error:
            return error


def _return_unchanged[T](value: T) -> T:
    return value
