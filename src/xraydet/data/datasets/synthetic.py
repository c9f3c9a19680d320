"""Reader for synthetic bags, which are generated once and stored as a YOLO-format dataset."""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from xraydet.config.base import ImageSide
from xraydet.data.datasets.yolo import read_yolo
from xraydet.data.images import write_image
from xraydet.data.records import SPLIT_NAMES, Listing
from xraydet.data.synthetic_generator import THREAT_FACTORIES, generate_bag
from xraydet.progress import track_progress
from xraydet.registry import DATASETS


@DATASETS.register("synthetic", classes=len(THREAT_FACTORIES))
def read_synthetic(
    root: Path,
    *,
    train: PositiveInt = 800,
    val: PositiveInt = 100,
    test: NonNegativeInt = 100,
    size: ImageSide = 256,
    max_items: PositiveInt = 3,
    item_size: Annotated[float, Field(ge=0.05, le=0.7)] = 0.3,
    seed: NonNegativeInt = 0,
) -> Listing:
    """Read a synthetic dataset, after generating it if `root` has none with these options.

    Args:
        root: The cache directory, which has a subdirectory for each combination of options.
        train: Number of training images.
        val: Number of validation images.
        test: Number of test images.
        size: Height and width of each image, in pixels.
        max_items: Maximum number of threats in an image.
        item_size: Typical length of a threat, as a fraction of `size`.
        seed: Seed of the generator.
    """
    dataset_directory = root / f"{train}-{val}-{test}_{size}px_{max_items}x{item_size:g}_seed{seed}"
    if not dataset_directory.exists():
        root.mkdir(parents=True, exist_ok=True)
        # Generate into a temporary directory and rename it, so that no process reads a partial dataset.
        temporary_directory = Path(tempfile.mkdtemp(prefix=".draft", dir=root))
        try:
            _generate_dataset(temporary_directory, (train, val, test), size, max_items, item_size, seed)
            temporary_directory.rename(dataset_directory)
        except OSError:
            if not dataset_directory.exists():  # If it exists, a concurrent process has generated it first.
                raise
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
    return read_yolo(dataset_directory)


def _generate_dataset(
    output_directory: Path,
    image_counts: tuple[int, int, int],
    image_size: int,
    max_threat_count: int,
    relative_threat_size: float,
    seed: int,
) -> None:
    """Write a YOLO-format dataset with `image_counts` images in train, val and test."""
    (output_directory / "classes.txt").write_text("\n".join(THREAT_FACTORIES))
    image_keys = [
        (split, image_index)
        for split, image_count in zip(SPLIT_NAMES, image_counts, strict=True)
        for image_index in range(image_count)
    ]
    for split, image_index in track_progress(image_keys, "Generating synthetic bags", len(image_keys)):
        rng = np.random.default_rng([seed, SPLIT_NAMES.index(split), image_index])
        sample = generate_bag(rng, image_size, max_threat_count, relative_threat_size)
        image_path = output_directory / split / f"synthetic_{split}_{image_index:05}.png"
        write_image(image_path, sample.image)
        box_centers = (sample.boxes[:, :2] + sample.boxes[:, 2:]) / 2 / image_size
        box_sizes = (sample.boxes[:, 2:] - sample.boxes[:, :2]) / image_size
        np.savetxt(image_path.with_suffix(".txt"), np.column_stack([sample.labels, box_centers, box_sizes]), "%g")
