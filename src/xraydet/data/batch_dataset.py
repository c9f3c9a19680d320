"""Training batches. Each is a function of the seed, the step and the hard negatives, whichever process makes it."""

import logging
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from xraydet.config.augment import AugmentConfig
from xraydet.data.cache import THUMBNAIL_STRIDE, ResizedImageCache, ThumbnailCache
from xraydet.data.hard_negatives import HardNegativePool
from xraydet.data.split import Split
from xraydet.data.transforms import build_transform_pipeline
from xraydet.data.transforms.affine import sample_transform
from xraydet.data.transforms.crop_mosaic import CropMosaic
from xraydet.data.transforms.curriculum import compute_run_progress
from xraydet.data.transforms.device import DeferredBatch
from xraydet.data.transforms.opencv_renderer import render_layers
from xraydet.data.transforms.params import TransformParams, concatenate_annotations
from xraydet.distributed import get_rank, get_world_size
from xraydet.errors import FileError, UserError
from xraydet.structures import Batch, Sample, Targets
from xraydet.threads import prefetch_map

ORDER_STREAM, BENIGN_STREAM, SAMPLE_STREAM, PIXEL_STREAM = range(4)  # independent streams of random numbers
MAX_CONSECUTIVE_READ_ERRORS = 10
MOSAIC_IMAGE_COUNT = 4
CLUTTER_IMAGE_COUNT = 4  # sources of background crops in one crop mosaic; few, since they may have to be decoded

log = logging.getLogger(__name__)


def count_epoch_images(splits: Sequence[Split], benign_share: float | None) -> tuple[int, int]:
    """Return the numbers of annotated and of benign images in an epoch over `splits`, as in `TrainBatchDataset`."""
    annotated_count = sum(len(split.get_annotated_indices()) for split in splits)
    benign_count = sum(int(np.count_nonzero(~split.has_threat)) for split in splits)
    if benign_share is not None and benign_count:
        benign_count = round(annotated_count * benign_share / (1 - benign_share))
    return annotated_count, benign_count


class TrainBatchDataset(torch.utils.data.Dataset[Batch | DeferredBatch]):
    """This rank's part of every batch of a run, indexed by step.

    An epoch contains every annotated image once. Its last batch is filled up with its first images.

    Args:
        image_cache: The resized images of the training split.
        config: The augmentation.
        batch_size: The total over all ranks.
        epochs: The length of the run.
        seed: Determines the order and the augmentation.
        benign_share: The fraction of benign images in an epoch; successive epochs cycle through all of them. With
            None, every epoch contains all benign images.
        augment_on_device: Return a `DeferredBatch`, which has transform parameters for `DeviceAugmenter` and no pixels.

    Attributes:
        hard_negatives: The pool from which crop mosaics sample.
        thumbnails: With `augment_on_device`, what the samplers read. `DeviceAugmenter` fills it. Otherwise None.
        transform_pipeline: The registered transforms.
        time_budget_fraction: The used fraction of the run's time budget, for the end of mosaic and the curriculum.
    """

    def __init__(
        self,
        image_cache: ResizedImageCache,
        config: AugmentConfig,
        *,
        batch_size: int,
        epochs: int,
        seed: int,
        benign_share: float | None = None,
        augment_on_device: bool = False,
    ) -> None:
        self.image_cache = image_cache
        self.config = config
        self.batch_size = batch_size
        self.epochs = epochs
        self.seed = seed
        self.rank = get_rank()
        self.world_size = get_world_size()
        self.hard_negatives = HardNegativePool()
        self.time_budget_fraction = 0.0

        split = image_cache.split
        # A view of a threat bag without a box is in neither set. It would teach that the threat is background.
        self.threat_indices = split.get_annotated_indices()
        self.benign_indices = np.flatnonzero(~split.has_threat)
        if not len(self.threat_indices):
            raise UserError(f"The train split in {split.root_directory} has no annotations to train on.")
        _, self.benign_count_per_epoch = count_epoch_images([split], benign_share)
        self.steps_per_epoch = math.ceil((len(self.threat_indices) + self.benign_count_per_epoch) / batch_size)

        self.transform_pipeline = build_transform_pipeline(config.transforms)
        self.thumbnails = ThumbnailCache(image_cache) if augment_on_device else None
        self._pixel_transforms = self.transform_pipeline.get_pixel_transforms() if augment_on_device else []
        pixel_stride = THUMBNAIL_STRIDE if augment_on_device else 1
        self._crop_mosaic = CropMosaic(image_cache, config, pixel_stride) if config.windows else None
        self._cached_orders: dict[int, np.ndarray] = {}  # of one epoch at a time

    def __len__(self) -> int:
        return self.epochs * self.steps_per_epoch

    def __getitem__(self, step: int) -> Batch | DeferredBatch:
        """Return the batch of the 0-based `step`."""
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        first_position = batch_index * self.batch_size
        positions = range(first_position + self.rank, first_position + self.batch_size, self.world_size)
        uses_mosaic = self.uses_mosaic(epoch, self.time_budget_fraction)
        if self.thumbnails:
            return self._sample_deferred_batch(epoch, positions, uses_mosaic)
        return self._render_batch(epoch, positions, uses_mosaic)

    def uses_mosaic(self, epoch: int, time_budget_fraction: float = 0.0) -> bool:
        """Return whether the 0-based `epoch` has mosaics, once that fraction of the time budget is used."""
        effective_epoch = max(epoch, time_budget_fraction * self.epochs)
        return self.config.mosaic > 0 and effective_epoch < self.epochs - self.config.close_mosaic

    def get_epoch_order(self, epoch: int) -> np.ndarray:
        """Return the image indices of the 0-based `epoch`, in training order."""
        if epoch not in self._cached_orders:
            benign_positions = np.arange(self.benign_count_per_epoch) + epoch * self.benign_count_per_epoch
            benign_order = self._create_rng(BENIGN_STREAM).permutation(self.benign_indices)
            image_indices = np.concatenate([self.threat_indices, benign_order.take(benign_positions, mode="wrap")])
            self._cached_orders = {epoch: self._create_rng(ORDER_STREAM, epoch).permutation(image_indices)}
        return self._cached_orders[epoch]

    def _render_batch(self, epoch: int, positions: range, uses_mosaic: bool) -> Batch:
        preprocess = self.image_cache.preprocess
        images = np.empty((len(positions), *preprocess.size, 3), np.uint8)
        samples = []
        files = []

        def sample_image(position: int) -> tuple[list[TransformParams], dict[int, np.ndarray], np.random.Generator]:
            rng = self._create_rng(SAMPLE_STREAM, epoch, position)
            return *self._sample_layers(epoch, position, uses_mosaic, rng), rng

        # Sampling decodes the scans that are not cached. Without loader workers, the model's cores are idle meanwhile.
        thread_count = torch.get_num_threads()
        map_function = partial(prefetch_map, max_workers=thread_count) if thread_count > 1 else map
        for (layers, source_images, rng), canvas in zip(map_function(sample_image, positions), images, strict=True):
            render_layers(layers, source_images, canvas, preprocess.pad)
            sample = self.transform_pipeline(Sample(canvas, *concatenate_annotations(layers)), rng)
            if sample.image is not canvas:
                canvas[...] = sample.image
            samples.append(sample)
            files.append(self._join_file_names(layers))
        targets = Targets.collate([sample.boxes for sample in samples], [sample.labels for sample in samples])
        return Batch(torch.from_numpy(images).permute(0, 3, 1, 2), targets, files)

    def _sample_deferred_batch(self, epoch: int, positions: range, uses_mosaic: bool) -> DeferredBatch:
        batch_layers = []
        batch_boxes = []
        batch_labels = []
        batch_pixel_params = []
        for position in positions:
            rng = self._create_rng(SAMPLE_STREAM, epoch, position)
            layers, _ = self._sample_layers(epoch, position, uses_mosaic, rng)
            boxes, labels = concatenate_annotations(layers)
            image_pixel_params = []
            for transform in self._pixel_transforms:
                pixel_params = transform.sample_optional_params(self.image_cache.preprocess.size, rng)
                if pixel_params is not None:
                    keep = transform.select_boxes(boxes, pixel_params)
                    boxes, labels = boxes[keep], labels[keep]
                image_pixel_params.append(pixel_params)
            batch_layers.append(layers)
            batch_boxes.append(boxes)
            batch_labels.append(labels)
            batch_pixel_params.append(image_pixel_params)
        seed = int(self._create_rng(PIXEL_STREAM, epoch, positions[0]).integers(2**63))
        files = [self._join_file_names(layers) for layers in batch_layers]
        targets = Targets.collate(batch_boxes, batch_labels)
        return DeferredBatch.collate(batch_layers, batch_pixel_params, seed, targets, files)

    def _sample_layers(
        self, epoch: int, position: int, uses_mosaic: bool, rng: np.random.Generator
    ) -> tuple[list[TransformParams], dict[int, np.ndarray]]:
        """Draw the built-in augmentation of one image, and of its overlay if it has one.

        Returns:
            The one or two layers, and their source images or thumbnails by index.
        """
        order = self.get_epoch_order(epoch)
        sources: dict[int, tuple[int, np.ndarray]] = {}

        def read_image(index: int) -> tuple[int, np.ndarray]:
            if index not in sources:
                sources[index] = self._read_image(index, order, rng)
            return sources[index]

        def sample_layer(first_image_index: int) -> TransformParams:
            image_indices = [first_image_index]
            if self._crop_mosaic and rng.random() < self.config.windows:
                image_indices += order[rng.integers(len(order), size=CLUTTER_IMAGE_COUNT - 1)].tolist()
                elapsed_epochs = epoch + position / (self.steps_per_epoch * self.batch_size)
                progress = compute_run_progress(elapsed_epochs, self.epochs, self.time_budget_fraction)
                return self._crop_mosaic.sample_transform(
                    np.array(image_indices), self.hard_negatives, read_image, progress, rng
                )
            if uses_mosaic and rng.random() < self.config.mosaic:
                image_indices += order[rng.integers(len(order), size=MOSAIC_IMAGE_COUNT - 1)].tolist()
            tiles = [self.image_cache.get_tile(*read_image(index)) for index in image_indices]
            return sample_transform(tiles, self.image_cache.preprocess.size, self.config, rng)

        layers = [sample_layer(int(order[position % len(order)]))]
        if self.config.overlay and epoch >= self.config.overlay_delay and rng.random() < self.config.overlay:
            layers.append(sample_layer(int(rng.choice(order))))
        return layers, dict(sources.values())

    def _read_image(self, index: int, order: np.ndarray, rng: np.random.Generator) -> tuple[int, np.ndarray]:
        """Return `index` and its image, or a random replacement, so that a damaged file does not end a long run."""
        for _ in range(MAX_CONSECUTIVE_READ_ERRORS):
            try:
                return index, (self.thumbnails or self.image_cache).get_image(index)
            except FileError as error:
                log.warning("%s A random training image replaces it.", error)
                index = int(rng.choice(order))
        raise UserError(
            f"{MAX_CONSECUTIVE_READ_ERRORS} consecutive training images could not be read. "
            f"Check that {self.image_cache.split.root_directory} is still accessible."
        )

    def _join_file_names(self, layers: list[TransformParams]) -> str:
        image_indices = np.concatenate([layer.tiles.image_indices for layer in layers])
        return " + ".join(self.image_cache.split.files.select(image_indices))

    def _create_rng(self, *stream_keys: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream_keys])
