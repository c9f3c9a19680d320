"""Readers for OPIXray and for HiXray, which has the same layout."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from xraydet.data.datasets.labels import build_missing_dataset_error, load_text_annotations, parse_floats
from xraydet.data.datasets.sample_lists import EMPTY_LIST_MESSAGE, SampleLists
from xraydet.data.datasets.samples import Sample, match_samples
from xraydet.data.directories import find_path, get_stem, walk_files
from xraydet.data.identity import format_candidates
from xraydet.data.images import IMAGE_SUFFIXES
from xraydet.data.records import Item, Listing, Problem, Record
from xraydet.errors import UserError
from xraydet.registry import DATASETS

OPIXRAY_CLASSES = ("Folding_Knife", "Straight_Knife", "Scissor", "Utility_Knife", "Multi-tool_Knife")
HIXRAY_CLASSES = (
    "Portable_Charger_1",
    "Portable_Charger_2",
    "Water",
    "Laptop",
    "Mobile_Phone",
    "Tablet",
    "Cosmetic",
    "Nonmetallic_Lighter",
)
OPIXRAY_VAL_FRACTION = 710 / 7109
"""The RPR-DETR paper holds out 710 of the 7,109 official training images."""
LAYOUT_TEMPLATE = """\
  train/train_image/<id>.jpg  train/train_annotation/<id>.txt  train/train_{list_name}.txt
  test/test_image/<id>.jpg    test/test_annotation/<id>.txt    test/test_{list_name}.txt"""


@DATASETS.register("opixray", classes=len(OPIXRAY_CLASSES))
def read_opixray(root: Path, *, benign: str | None = None) -> Listing:
    """Read OPIXray. Its occlusion levels become the subsets OL1 to OL3.

    Args:
        root: The directory that contains `train` and `test`.
        benign: A directory of additional benign images, absolute or relative to `root`. They are split 7:1:2.
    """
    listing = _read_dataset("OPIXray", root, "knife", OPIXRAY_CLASSES)
    listing.val_share = OPIXRAY_VAL_FRACTION
    listing.shares = (0.7, 0.1, 0.2)
    if benign is not None:
        benign_directory = root / Path(benign).expanduser()
        if not benign_directory.is_dir():
            raise UserError(f"data.benign must be a directory of benign images, but {benign_directory} is not one.")
        benign_records = map(Record, walk_files(benign_directory, IMAGE_SUFFIXES))
        listing.records = chain(listing.records, benign_records)
    return listing


@DATASETS.register("hixray", classes=len(HIXRAY_CLASSES))
def read_hixray(root: Path) -> Listing:
    """Read HiXray from the directory that contains `train` and `test`."""
    return _read_dataset("HiXray", root, "name", HIXRAY_CLASSES)


def _read_dataset(dataset_name: str, root: Path, list_name: str, class_names: Sequence[str]) -> Listing:
    """Read a dataset in the OPIXray layout, whose split lists are named `<split>_<list_name>.txt`."""
    problems: list[Problem] = []
    record_iterators = []
    for split in ("train", "test"):
        split_directory = find_path(root, split)
        entry_names = (f"{split}_image", f"{split}_annotation", f"{split}_{list_name}.txt")
        if split_directory and find_path(split_directory, *entry_names):
            record_iterators.append(_iterate_records(split_directory, split, list_name, problems))
    if not record_iterators:
        layout = LAYOUT_TEMPLATE.format(list_name=list_name)
        source = f"https://github.com/{dataset_name}-author/{dataset_name}"
        raise build_missing_dataset_error(dataset_name, root, layout, source)
    return Listing(root, chain.from_iterable(record_iterators), class_names, problems=problems)


def _iterate_records(split_directory: Path, split: str, list_name: str, problems: list[Problem]) -> Iterator[Record]:
    """Yield the records of one split, and append to `problems` for each file that its split list omits."""
    image_directory = find_path(split_directory, f"{split}_image")
    image_paths = list(walk_files(image_directory, IMAGE_SUFFIXES))
    label_files = list(walk_files(find_path(split_directory, f"{split}_annotation"), {".txt"}))
    samples = match_samples(split_directory, image_paths, label_files)
    image_directory = image_directory or split_directory / f"{split}_image"
    reader = SampleLists(split_directory, samples, image_directory, problems)

    subset_names = _find_subset_lists(split_directory, f"{split}_{list_name}", problems)
    list_path = find_path(split_directory, f"{split}_{list_name}.txt")
    samples_by_list = reader.read_lists([*subset_names, *([list_path] if list_path else [])])
    for path, list_samples in samples_by_list.items():
        if samples and not list_samples:
            problems.append(Problem(str(path), EMPTY_LIST_MESSAGE, blocking=path == list_path))
    listed_samples = samples_by_list[list_path] if list_path else samples
    listed_paths = {sample.path for sample in listed_samples}
    message = f"The file is not listed in {split}_{list_name}.txt, and is skipped."
    for sample in samples:
        if sample.path not in listed_paths:
            problems.append(Problem(sample.label_file or sample.path, message, blocking=False))

    paths_by_subset: dict[str, set[str]] = {}
    for subset_path, name in subset_names.items():
        paths = {sample.path for sample in samples_by_list[subset_path]}
        paths_by_subset.setdefault(name, set()).update(paths)
        if absent_paths := sorted(paths - listed_paths):
            message = (
                f"{len(absent_paths):,} listed images are not in the {split} split, so the subset {name} lacks them: "
                f"{format_candidates(absent_paths)}."
            )
            problems.append(Problem(str(subset_path), message, blocking=False))

    for sample in listed_samples:
        subsets = tuple(name for name, paths in paths_by_subset.items() if sample.path in paths)
        image_path = sample.image_path or str(image_directory / f"{get_stem(sample.path)}.jpg")
        yield _load_sample(Record(image_path, split=split, subsets=subsets), sample)


def _find_subset_lists(split_directory: Path, list_stem: str, problems: list[Problem]) -> dict[Path, str]:
    """Map the lists `<list_stem>-<level>.txt` to their subset names, and warn about each list with an unknown name."""
    subset_names = {}
    for path in sorted(split_directory.glob("[!.]*.txt", case_sensitive=False)):
        if match := re.fullmatch(rf"{list_stem}[-_]([123])", path.stem, re.IGNORECASE):
            subset_names[path] = f"OL{match[1]}"
        elif path.stem.casefold() != list_stem:
            message = f"The file is not read. The list of this split must be named {list_stem}.txt."
            problems.append(Problem(str(path), message, blocking=False))
    return subset_names


def _load_sample(record: Record, sample: Sample) -> Record:
    """Return `record` with the annotations or the problems of `sample`."""
    if sample.problems:
        return record._replace(threat=True, problems=sample.problems)
    if sample.label_file is None:
        return record._replace(items=None, threat=True)
    record = load_text_annotations(record, sample.label_file, _parse_annotation)
    if sample.image_path is None and os.path.exists(record.image):  # It belongs to another label file.
        problem = Problem(sample.label_file, "No image matches the label file. Restore the image, or remove the file.")
        return record._replace(threat=True, problems=[*record.problems, problem])
    return record


def _parse_annotation(fields: list[str], line_number: int) -> Item:
    if not 6 <= len(fields) < 11:  # Two annotations on one line have at least 11 values.
        raise ValueError(f"Expected 6 values (image, class, x1, y1, x2, y2), got {len(fields)}.")
    # Index from the end, because the image name may contain spaces.
    return Item(fields[-5], parse_floats(fields[-4:]), line_number)
