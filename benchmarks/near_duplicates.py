"""Measure the recall of the near-duplicate search on a dataset with known groups, or its growth to 100,000 scans.

python -m benchmarks.near_duplicates recall DATA_YAML GROUPS_TSV [--split test]
python -m benchmarks.near_duplicates growth [--counts 12500 25000 50000 100000]

GROUPS_TSV has the columns `id`, an image's stem, and `group`. `growth` searches generated thumbnails, so it excludes
decoding, which takes a constant time for each image.
"""

import argparse
import csv
import sys
import time
import tracemalloc
from pathlib import Path

import cv2
import numpy as np

from xraydet.analysis.leakage import find_leakage
from xraydet.config.data import DataConfig
from xraydet.data import DatasetIndex
from xraydet.data.near_duplicates import group_thumbnails
from xraydet.data.thumbnails import THUMBNAIL_SIZE

MIN_RECALL = 0.9
MAX_COST_PER_IMAGE_RATIO = 2


def measure_recall(data_path: Path, groups_path: Path, split_name: str) -> None:
    """Print how many of the split's scans whose group also lies in train are paired with a training scan."""
    with groups_path.open(encoding="utf-8", newline="") as file:
        groups_by_stem = {row["id"]: row["group"] for row in csv.DictReader(file, delimiter="\t")}
    dataset = DatasetIndex(DataConfig(name="yolo", root=str(data_path)))
    splits = [dataset.inspect_split(name) for name in dataset.split_names]
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    pairs = find_leakage(splits, None).pairs
    print(f"{time.perf_counter() - start_time:.1f} s, and {time.process_time() - start_cpu_time:.1f} s of CPU time")

    stems = {split.name: {Path(file).stem for file in split.files} for split in splits}
    train_groups = {groups_by_stem[stem] for stem in stems["train"]}
    expected = {stem for stem in stems[split_name] if groups_by_stem[stem] in train_groups}
    flagged = {Path(second).stem for first, second in pairs if Path(first).stem in stems["train"]} & stems[split_name]
    print(f"Found {len(flagged & expected)} of {len(expected)} {split_name} scans whose group also lies in train")
    print(f"Flagged {len(flagged - expected)} of the other {len(stems[split_name] - expected)}")
    if len(flagged & expected) < MIN_RECALL * len(expected):
        sys.exit("FAILED")


def generate_thumbnails(count: int) -> np.ndarray:
    """Return `count` thumbnails of one tray with random contents.

    A tenth are blank, a tenth are identical, and a tenth are noisy copies of one image. The last tenth are noisy
    copies of the tenth before it.
    """
    rng = np.random.default_rng(0)
    thumbnails = np.full((count, THUMBNAIL_SIZE, THUMBNAIL_SIZE), 250, np.uint8)
    tenth = count // 10
    for thumbnail in thumbnails[tenth:]:
        cv2.rectangle(thumbnail, (2, 2), (THUMBNAIL_SIZE - 3, THUMBNAIL_SIZE - 3), 90, 2)
        for x, y, width, height, value in rng.integers((6, 6, 3, 3, 30), (34, 34, 12, 12, 200), (6, 5)).tolist():
            thumbnail[y : y + height, x : x + width] = value
    thumbnails[tenth : 3 * tenth] = thumbnails[tenth]
    thumbnails[-tenth:] = thumbnails[-2 * tenth : -tenth]
    for copies in (thumbnails[2 * tenth : 3 * tenth], thumbnails[-tenth:]):
        copies += rng.integers(5, size=copies.shape, dtype=np.uint8)
    return thumbnails


def measure_growth(counts: list[int]) -> None:
    """Print the CPU time, the peak memory and the recall of the search for each image count."""
    costs_per_image = []
    for count in counts:
        thumbnails = generate_thumbnails(count)
        start_time = time.process_time()
        group_indices = group_thumbnails(thumbnails)
        seconds = time.process_time() - start_time
        tracemalloc.start()  # Tracing is slow, so it has a call of its own.
        group_thumbnails(thumbnails)
        peak_mb = (tracemalloc.get_traced_memory()[1] + thumbnails.nbytes) / 1e6
        tracemalloc.stop()
        tenth = count // 10
        recall = np.mean(group_indices[-tenth:] == group_indices[-2 * tenth : -tenth])
        print(
            f"{count:,} scans: {seconds:.1f} s of CPU time, {peak_mb:.0f} MB, {recall:.2%} of the copies found, "
            f"{len(np.unique(group_indices)):,} groups of {count - 3 * tenth + 1:,} expected"
        )
        costs_per_image.append(np.array([seconds, peak_mb]) / count)
    if (costs_per_image[-1] > MAX_COST_PER_IMAGE_RATIO * costs_per_image[0]).any():
        sys.exit("FAILED")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(dest="measurement", required=True)
    recall_parser = subparsers.add_parser("recall")
    recall_parser.add_argument("data_path", type=Path)
    recall_parser.add_argument("groups_path", type=Path)
    recall_parser.add_argument("--split", default="test")
    growth_parser = subparsers.add_parser("growth")
    growth_parser.add_argument("--counts", type=int, nargs="+", default=[12_500, 25_000, 50_000, 100_000])
    options = parser.parse_args()
    if options.measurement == "recall":
        measure_recall(options.data_path, options.groups_path, options.split)
    else:
        measure_growth(options.counts)


if __name__ == "__main__":
    main()
