"""Augmentation of whole batches, from training images that stay in device memory."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from xraydet.data.cache import ThumbnailCache
from xraydet.data.transforms.params import IDENTITY_COLOR_GAINS, Tiles, TransformParams
from xraydet.data.transforms.pixel_transform import PixelTransform
from xraydet.data.transforms.torch_renderer import AxisMaps, compute_axis_maps, render_images
from xraydet.distributed import get_local_world_size
from xraydet.errors import FileError
from xraydet.progress import track_progress
from xraydet.structures import Batch, Targets
from xraydet.threads import get_cpu_count, prefetch_map

IMAGES_PER_COPY = 8
MAX_LOADING_THREADS = 16
BYTES_PER_PIXEL = 4
TRAILING_ROWS = 3
"""Rows of the pad value after the last image: its border, and the rows that are interpolated with a weight of 0."""


class DeferredLayer(NamedTuple):
    """One layer of each of B images.

    Attributes:
        tiles: The result of `Tiles.stack`.
        hsv_gains: [B, 3].
    """

    tiles: Tiles
    hsv_gains: np.ndarray

    @classmethod
    def collate(cls, params: Sequence[TransformParams]) -> DeferredLayer:
        return cls(Tiles.stack([entry.tiles for entry in params]), np.array([entry.hsv_gains for entry in params]))


class DeferredBatch(NamedTuple):
    """A batch that holds parameters instead of pixels, for `DeviceAugmenter` to render.

    It has no tensors, since a worker would send each through its own block of shared memory, which is much slower.

    Attributes:
        base: The first layer of each image.
        overlay: The last layer of each image, so that its shapes are those of `base`. None if no image has two.
        has_overlay: bool [B], whether an image has two layers.
        pixel_params: For each `PixelTransform`, the parameters of each image, or None for an image that it skips.
        seed: For the random numbers that are drawn per pixel.
        targets: The fields of `Targets`.
        files: For each image, the names of its source files.
    """

    base: DeferredLayer
    overlay: DeferredLayer | None
    has_overlay: np.ndarray
    pixel_params: Sequence[Sequence[np.ndarray | None]]
    seed: int
    targets: Sequence[np.ndarray]
    files: Sequence[str]

    @classmethod
    def collate(
        cls,
        layers: Sequence[Sequence[TransformParams]],
        pixel_params: Sequence[Sequence[np.ndarray | None]],
        seed: int,
        targets: Targets,
        files: Sequence[str],
    ) -> DeferredBatch:
        """Stack the parameters of B images. `layers` and `pixel_params` are indexed by image first."""
        has_overlay = np.array([len(entry) > 1 for entry in layers])
        return cls(
            base=DeferredLayer.collate([entry[0] for entry in layers]),
            overlay=DeferredLayer.collate([entry[-1] for entry in layers]) if has_overlay.any() else None,
            has_overlay=has_overlay,
            pixel_params=list(zip(*pixel_params, strict=True)),
            seed=seed,
            targets=[tensor.numpy() for tensor in targets],
            files=files,
        )


def compute_atlas_shape(image_sizes: np.ndarray) -> tuple[int, int]:
    """Return the rows and columns of the atlas of `DeviceAugmenter`, for images of heights and widths [N, 2]."""
    return int((image_sizes[:, 0] + 1).sum()) + TRAILING_ROWS, int(image_sizes[:, 1].max()) + 2


class DeviceAugmenter:
    """Holds all resized images of a split on a device, and renders batches from them.

    The images are one below the other in one tensor, the atlas, with a border of the pad value around each.

    Args:
        thumbnails: Its `image_cache` is the source of the images, which are all read at construction. It receives each
            image or its read error, for the samplers.
        pixel_transforms: The transforms that `DeferredBatch.pixel_params` belongs to.
        device: The device for the images and the rendered batches.
        compile: Whether to render training batches with `torch.compile`.
    """

    def __init__(
        self,
        thumbnails: ThumbnailCache,
        pixel_transforms: Sequence[PixelTransform],
        device: torch.device,
        *,
        compile: bool = False,
    ) -> None:
        self.thumbnails = thumbnails
        self.image_cache = thumbnails.image_cache
        self.pixel_transforms = pixel_transforms
        self.device = device
        sizes = self.image_cache.sizes
        self._atlas = torch.empty(compute_atlas_shape(sizes), dtype=torch.int32, device=device)
        self._border_rows = np.append(0, (sizes[:, 0] + 1).cumsum())  # the row above each image, and below the last
        self._pixel_offsets = (self._border_rows[:-1] + 1) * self._atlas.shape[1] + 1
        self._render_images = torch.compile(render_images, dynamic=False) if compile else render_images
        self._generator = torch.Generator(device)
        self._load_images()

    def augment_batch(self, batch: DeferredBatch) -> Batch:
        """Render the images of `batch` on the device, as uint8 [B, 3, H, W]. The targets stay on the host."""
        images = self._render_layer(batch.base)
        if batch.overlay:
            products = (self._render_layer(batch.overlay) / 255).mul_(images).round_().to(torch.uint8)
            images = torch.where(self._copy_to_device(batch.has_overlay)[:, None, None, None], products, images)
        self._generator.manual_seed(batch.seed)
        for transform, params in zip(self.pixel_transforms, batch.pixel_params, strict=True):
            images = self._apply_pixel_transform(transform, images, params)
        return Batch(images, Targets(*map(self._convert_to_tensor, batch.targets)), batch.files)

    def get_padded_images(self, image_indices: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Return B images without augmentation, each centered on a canvas of the training size.

        Returns:
            uint8 RGB [B, 3, H, W] on the device, and the x and y [B, 2] of each image's corner on its canvas.
        """
        size = self.image_cache.preprocess.size
        extents = self.image_cache.sizes[image_indices, ::-1]
        corners = (size[::-1] - extents) // 2
        tiles = Tiles(
            image_indices=image_indices,
            destination_boxes=np.c_[corners, corners + extents],
            source_boxes=np.c_[np.zeros(extents.shape), extents],
            is_transposed=np.zeros(len(extents), bool),
            is_cropped=np.ones(len(extents), bool),
            color_gains=IDENTITY_COLOR_GAINS.repeat(len(extents), 0),
        )
        stacked = Tiles.stack([Tiles(*fields) for fields in zip(*(field[:, None] for field in tiles), strict=True)])
        return render_images(self._atlas, self._build_axis_maps(stacked), None, None, size), corners

    def _render_layer(self, layer: DeferredLayer) -> Tensor:
        color_gains = None
        if (layer.tiles.color_gains != IDENTITY_COLOR_GAINS).any():
            color_gains = self._copy_to_device(layer.tiles.color_gains.transpose(2, 0, 1).astype(np.float16, "C"))
        hsv_gains = None
        if (layer.hsv_gains != 1).any():
            hsv_gains = self._copy_to_device(layer.hsv_gains.T[..., None, None].astype(np.float16, "C"))
        maps = self._build_axis_maps(layer.tiles)
        return self._render_images(self._atlas, maps, color_gains, hsv_gains, self.image_cache.preprocess.size)

    def _build_axis_maps(self, tiles: Tiles) -> AxisMaps:
        arrays = compute_axis_maps(tiles, self.image_cache.sizes, self._pixel_offsets, self._atlas.shape[1])
        return AxisMaps(*(field for array in arrays for field in self._copy_to_device(array)))

    def _apply_pixel_transform(
        self, transform: PixelTransform, images: Tensor, params: Sequence[np.ndarray | None]
    ) -> Tensor:
        """Transform the whole batch, which keeps the shapes static, and restore the images whose `params` are None."""
        placeholder = next((entry for entry in params if entry is not None), None)
        if placeholder is None:
            return images
        stacked_params = np.array([placeholder if entry is None else entry for entry in params], np.float32)
        transformed = transform.transform_uint8_batch(images, self._copy_to_device(stacked_params), self._generator)
        is_skipped = self._copy_to_device(np.array([entry is None for entry in params]))
        return torch.where(is_skipped[:, None, None, None], images, transformed)

    def _convert_to_tensor(self, array: np.ndarray) -> Tensor:
        """Return `array` as a host tensor, pinned for a GPU: a copy from pageable memory may block the host."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def _copy_to_device(self, array: np.ndarray) -> Tensor:
        return self._convert_to_tensor(array).to(self.device, non_blocking=True)

    def _load_images(self) -> None:
        """Fill the atlas. Threads decode, resize and lay out blocks of rows, and this one only copies them."""
        image_count = len(self.image_cache.sizes)
        chunks = list(batched(range(image_count), IMAGES_PER_COPY))
        thread_count = int(np.clip(get_cpu_count() // get_local_world_size(), 1, MAX_LOADING_THREADS))
        blocks = prefetch_map(self._read_block, chunks, buffer_size=2 * thread_count, max_workers=thread_count)
        for chunk, block in zip(chunks, track_progress(blocks, "Loading scans", len(chunks)), strict=True):
            self._atlas[self._border_rows[chunk[0]] :][: len(block)].copy_(block)

    def _read_block(self, image_indices: Sequence[int]) -> Tensor:
        """Return the atlas's rows for consecutive images, and `TRAILING_ROWS` more, which the next block overwrites."""
        border_rows = self._border_rows[image_indices[0] : image_indices[-1] + 2] - self._border_rows[image_indices[0]]
        shape = (border_rows[-1] + TRAILING_ROWS, self._atlas.shape[1], BYTES_PER_PIXEL)
        block = np.full(shape, self.image_cache.preprocess.pad, np.uint8)
        for index, border_row in zip(image_indices, border_rows[:-1], strict=True):
            try:
                image = self.image_cache.get_image(index)
            except FileError as error:
                self.thumbnails.errors[index] = error
                continue
            self.thumbnails.store_image(index, image)
            height, width = image.shape[:2]
            cv2.cvtColor(image, cv2.COLOR_RGB2RGBA, dst=block[border_row + 1 :][:height, 1 : width + 1])
        return torch.from_numpy(block.view(np.int32)[..., 0])
