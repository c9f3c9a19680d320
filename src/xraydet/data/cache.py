"""A shared-memory cache of decoded and resized training images."""

from functools import cache
from multiprocessing import RawArray

import numpy as np

from xraydet.config.schema import PreprocessConfig
from xraydet.data.images import read_image
from xraydet.data.preprocess import compute_resized_size, resize_image
from xraydet.data.split import Split
from xraydet.data.transforms.affine import MosaicTile
from xraydet.errors import FileError

UNCACHED_OFFSET = -1
THUMBNAIL_STRIDE = 8


class ResizedImageCache:
    """The images of a split at the network's input scale, cached in memory that loader workers share.

    The first worker that needs an image stores it. There is no lock, since concurrent writers write the same bytes.

    Args:
        split: The images and their annotations. An image whose size it does not record is never cached.
        preprocess: The input size, resize mode and white level.
        max_bytes: Capacity in bytes. Images of threat bags have priority, since every epoch reads them.

    Attributes:
        sizes: int64 [N, 2], the result of `compute_resized_sizes`.
        boxes: xyxy [M, 4], all annotations but crowd regions, in the pixels of their resized images.
        labels: Their class indices [M].
        box_offsets: [N + 1]. The boxes of image i are at `box_offsets[i]:box_offsets[i + 1]`.
    """

    def __init__(self, split: Split, preprocess: PreprocessConfig, max_bytes: float) -> None:
        self.split = split
        self.preprocess = preprocess
        self.sizes = compute_resized_sizes(split, preprocess)
        is_target = ~split.annotations.crowd
        image_indices = split.get_annotation_image_indices()[is_target]
        original_extents = np.tile(split.image_sizes[image_indices, ::-1], 2)
        scales = np.tile(self.sizes[image_indices, ::-1], 2) / original_extents
        self.boxes = split.annotations.boxes[is_target].clip(0, original_extents) * scales
        self.labels = split.annotations.labels[is_target]
        self.box_offsets = np.append(0, np.bincount(image_indices, minlength=len(split)).cumsum())

        indices = np.flatnonzero(split.image_sizes[:, 0])
        indices = indices[np.argsort(~split.has_threat[indices], kind="stable")]
        byte_counts = 3 * self.sizes[indices].prod(1)
        end_offsets = byte_counts.cumsum()
        is_within_capacity = end_offsets <= max_bytes
        self._offsets = np.full(len(split), UNCACHED_OFFSET)
        self._offsets[indices[is_within_capacity]] = (end_offsets - byte_counts)[is_within_capacity]
        self._buffer = RawArray("B", int(byte_counts[is_within_capacity].sum()))
        self._is_stored = RawArray("B", len(split))

    def get_size(self, index: int, image: np.ndarray) -> tuple[int, int]:
        """Return the height and width of a resized image, which are those of `image` if the split records none."""
        height, width = self.sizes[index].tolist()
        return (height, width) if height else (image.shape[0], image.shape[1])

    def get_tile(self, index: int, image: np.ndarray) -> MosaicTile:
        """Return the size and the targets of a resized image. `image` is as for `get_size`."""
        start, end = self.box_offsets[index : index + 2].tolist()
        return MosaicTile(index, self.get_size(index, image), self.boxes[start:end], self.labels[start:end])

    def get_image(self, index: int) -> np.ndarray:
        """Return the resized image at `index` as uint8 RGB [H, W, 3]. It may be shared memory, so do not modify it.

        Raises:
            FileError: If the file is unreadable, or its size differs from the one that the split records.
        """
        original_size = tuple(self.split.image_sizes[index].tolist())
        if self._offsets[index] == UNCACHED_OFFSET:
            return self._read_resized_image(index, original_size)
        shape = (*self.sizes[index].tolist(), 3)
        image: np.ndarray = np.ndarray(shape, np.uint8, self._buffer, self._offsets[index])
        if not self._is_stored[index]:
            image[:] = self._read_resized_image(index, original_size)
            self._is_stored[index] = True
        return image

    def _read_resized_image(self, index: int, expected_size: tuple[int, ...]) -> np.ndarray:
        """Decode and resize an image. An `expected_size` of (0, 0) means that the size is unknown."""
        path = self.split.get_image_path(index)
        image = read_image(path, self.preprocess.white_level)
        if expected_size[0] and image.shape[:2] != expected_size:
            raise FileError(
                path,
                f"The image has changed since training began, from {expected_size[1]} x {expected_size[0]} "
                f"to {image.shape[1]} x {image.shape[0]} pixels.",
            )
        return resize_image(image, self.preprocess)


class ThumbnailCache:
    """Every `THUMBNAIL_STRIDE`-th row and column of each resized image, in memory that loader workers share.

    It is what the samplers read when the images themselves are on the device.

    Args:
        image_cache: The images. Its split must record all sizes.

    Attributes:
        errors: The error of each image that could not be read, by index. Workers have a copy from their start.
    """

    def __init__(self, image_cache: ResizedImageCache) -> None:
        self.image_cache = image_cache
        self.errors: dict[int, FileError] = {}
        sizes = -(-image_cache.sizes // THUMBNAIL_STRIDE)
        offsets = np.append(0, 3 * sizes.prod(1).cumsum())
        self._layouts = np.c_[sizes, offsets[:-1]]
        self._buffer = RawArray("B", int(offsets[-1]))

    def store_image(self, index: int, image: np.ndarray) -> None:
        """Subsample and store the resized `image` [H, W, 3]."""
        self.get_image(index)[:] = image[::THUMBNAIL_STRIDE, ::THUMBNAIL_STRIDE]

    def get_image(self, index: int) -> np.ndarray:
        """Return the uint8 RGB thumbnail at `index`, or raise the image's FileError."""
        if index in self.errors:
            raise self.errors[index].with_traceback(None)
        height, width, offset = self._layouts[index].tolist()
        return np.ndarray((height, width, 3), np.uint8, self._buffer, offset)


def compute_resized_sizes(split: Split, preprocess: PreprocessConfig) -> np.ndarray:
    """Return int64 [N, 2], the height and width of each resized image; zeros where `split` does not record a size."""
    compute_size = cache(lambda height, width: compute_resized_size((height, width), preprocess))
    is_recorded = split.image_sizes[:, 0] > 0
    sizes = np.zeros((len(split), 2), np.int64)
    sizes[is_recorded] = np.reshape([compute_size(*size) for size in split.image_sizes[is_recorded].tolist()], (-1, 2))
    return sizes
