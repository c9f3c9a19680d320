"""Measure the time and memory to index a dataset of SIXray's size, and the private memory of a data loader worker.

python -m benchmarks.large_index [--directory DIRECTORY]

Linux only. The dataset consists of 1,059,231 hard links. DIRECTORY is kept, and is reused if it exists.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.process_memory import read_memory_mb
from xraydet.config.augment import AugmentConfig
from xraydet.config.data import DataConfig
from xraydet.config.schema import PreprocessConfig
from xraydet.data import DatasetIndex, Split
from xraydet.data.batch_dataset import TrainBatchDataset
from xraydet.data.cache import ResizedImageCache
from xraydet.data.images import write_image
from xraydet.data.loader import iterate_train_batches
from xraydet.progress import track_progress

THREAT_IMAGE_COUNT = 8_929
BENIGN_IMAGE_COUNT = 1_050_302
LINKS_PER_FILE = 30_000  # file systems limit the number of hard links to one file
ANNOTATION_XML = (
    "<annotation><object><name>Gun</name>"
    "<bndbox><xmin>8</xmin><ymin>8</ymin><xmax>40</xmax><ymax>30</ymax></bndbox>"
    "</object></annotation>"
)

MAX_INDEX_SECONDS = 20
MAX_INDEX_MB = 500
MAX_WORKER_GROWTH_MB = 10


def write_dataset(root_directory: Path) -> None:
    """Write a dataset in SIXray's layout, with identical 64 x 64 images."""
    annotation_directory = root_directory / "Annotation"
    annotation_directory.mkdir(parents=True)
    threat_stems = [f"P{index:05}" for index in range(1, THREAT_IMAGE_COUNT + 1)]
    benign_stems = [f"N{index:07}" for index in range(1, BENIGN_IMAGE_COUNT + 1)]
    for stem in threat_stems:
        (annotation_directory / f"{stem}.xml").write_text(ANNOTATION_XML)
    stems = threat_stems + benign_stems
    for index, stem in enumerate(track_progress(stems, "Linking", len(stems))):
        image_path = f"{root_directory}/JPEGImage/{stem}.jpg"
        if index % LINKS_PER_FILE == 0:
            write_image(Path(image_path), np.full((64, 64, 3), 200, np.uint8))
            link_target = image_path
        else:
            os.link(link_target, image_path)


def measure_worker_growth_mb(split: Split) -> float:
    """Return the increase in a loader worker's private memory from batch 600 to batch 1,800."""
    image_cache = ResizedImageCache(split, PreprocessConfig(size=(64, 64)), max_bytes=0)
    batch_dataset = TrainBatchDataset(
        image_cache, AugmentConfig(mosaic=1), batch_size=32, epochs=100, seed=0, benign_share=0.5
    )
    private_mb = []
    with closing(iterate_train_batches(batch_dataset, 0, workers=2)) as batches:
        for batch_count in (600, 1200):
            image_count = sum(len(batch.images) for batch in islice(batches, batch_count))
            workers = multiprocessing.active_children()
            private_mb.append(max(read_memory_mb("Private_Dirty", worker.pid, "smaps_rollup") for worker in workers))
            print(f"After {image_count:,} more mosaics, a worker has {private_mb[-1]:.0f} MB of private memory")
    return private_mb[1] - private_mb[0]


def run_benchmark(root_directory: Path) -> None:
    baseline_mb = read_memory_mb("VmRSS")
    start_time = time.perf_counter()
    dataset = DatasetIndex(DataConfig(name="sixray", root=str(root_directory)))
    splits = [dataset.get_split(name) for name in dataset.split_names]
    index_seconds = time.perf_counter() - start_time
    index_mb = read_memory_mb("VmHWM") - baseline_mb
    print(f"{sum(map(len, splits)):,} scans loaded and checked in {index_seconds:.1f} s")
    print(f"Peak memory: {index_mb:.0f} MB, in addition to {baseline_mb:.0f} MB for Python and torch")

    worker_growth_mb = measure_worker_growth_mb(splits[0])
    if index_seconds > MAX_INDEX_SECONDS or index_mb > MAX_INDEX_MB or worker_growth_mb > MAX_WORKER_GROWTH_MB:
        sys.exit("FAILED")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--directory", type=Path, help="location of the dataset; by default a temporary directory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root_directory = options.directory or Path(temporary_directory, "sixray")
        if not root_directory.exists():
            # A separate process, so that writing the dataset does not count toward the peak memory.
            writer = multiprocessing.Process(target=write_dataset, args=(root_directory,))
            writer.start()
            writer.join()
        run_benchmark(root_directory)


if __name__ == "__main__":
    main()
