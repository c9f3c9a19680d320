"""Reader for Pascal VOC, in the layouts of the VOC devkit, CVAT, Roboflow, Label Studio, FiftyOne and LabelImg."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from xraydet.data.classes import normalize_class_name
from xraydet.data.datasets.labels import build_missing_dataset_error, build_missing_image_record
from xraydet.data.datasets.samples import Sample, match_samples
from xraydet.data.datasets.voc_splits import assign_voc_splits, find_nearest_directory
from xraydet.data.datasets.voc_xml import load_voc_annotations
from xraydet.data.directories import walk_files
from xraydet.data.images import IMAGE_SUFFIXES
from xraydet.data.records import Listing, Problem, Record
from xraydet.errors import FileError
from xraydet.files import read_lines
from xraydet.registry import DATASETS

LAYOUT = """\
  JPEGImages/<id>.jpg  Annotations/<id>.xml  and, optionally, ImageSets/Main/{train,val,test}.txt
  or each <id>.xml next to its image, optionally in directories named train, valid and test"""
MASK_DIRECTORY_NAMES = frozenset({"segmentationclass", "segmentationobject"})


@DATASETS.register("voc")
def read_voc(
    root: Path,
    *,
    classes: list[str] | None = None,
    unlabelled: Literal["leave_out", "benign"] = "leave_out",
    image_sets: bool = True,
) -> Listing:
    """Read a dataset in the Pascal VOC format.

    Args:
        root: The dataset directory, or a directory that contains several, such as `VOCdevkit`.
        classes: Class names in label order. By default, those in `labelmap.txt`, or else those that are annotated.
        unlabelled: Whether an image without an XML file is skipped ("leave_out") or is benign ("benign").
        image_sets: Whether to apply the dataset's own split lists. If False, the images that they omit are read too.
    """
    paths = list(walk_files(root, {".xml", ".txt", *IMAGE_SUFFIXES})) if root.is_dir() else []
    label_files = [path for path in paths if path.lower().endswith(".xml")]
    if not label_files:
        raise build_missing_dataset_error("Pascal VOC", root, LAYOUT)
    text_files = [path for path in paths if path.lower().endswith(".txt")]
    image_paths = _select_scans(root, [path for path in paths if not path.lower().endswith((".xml", ".txt"))])

    problems: list[Problem] = []
    samples = match_samples(root, image_paths, label_files)
    assignments = assign_voc_splits(root, samples, text_files if image_sets else (), problems)
    records = [_build_record(sample, split, is_benign=unlabelled == "benign") for sample, split in assignments]
    if not classes:
        label_maps = {
            os.path.dirname(path): _read_label_map(path)
            for path in text_files
            if os.path.basename(path).casefold() == "labelmap.txt"
        }
        classes = _apply_label_maps(records, {directory: names for directory, names in label_maps.items() if names})
    return Listing(root, records, classes, problems=problems)


def _select_scans(root: Path, image_paths: Sequence[str]) -> list[str]:
    """Exclude segmentation masks, and the other images that lie beside a `JPEGImages` directory instead of in it."""
    names_by_directory = {
        directory: Path(os.path.relpath(directory, root).casefold()).parts
        for directory in set(map(os.path.dirname, image_paths))
    }
    voc_roots = {names[: names.index("jpegimages")] for names in names_by_directory.values() if "jpegimages" in names}
    scan_directories = set()
    for directory, names in names_by_directory.items():
        is_in_voc_root = any(names[:depth] in voc_roots for depth in range(len(names) + 1))
        if "jpegimages" in names or (MASK_DIRECTORY_NAMES.isdisjoint(names) and not is_in_voc_root):
            scan_directories.add(directory)
    return [path for path in image_paths if os.path.dirname(path) in scan_directories]


def _build_record(sample: Sample, split: str | None, *, is_benign: bool) -> Record:
    """Return the record of `sample`. `is_benign` applies to an image without an XML file."""
    if sample.problems:
        return Record(sample.path, split=split, threat=True, problems=sample.problems)
    if sample.image_path is None:
        return build_missing_image_record(sample.path, split)
    if sample.label_file:
        return load_voc_annotations(Record(sample.image_path, split=split), sample.label_file)
    if is_benign:
        return Record(sample.image_path, split=split)
    message = "The image has no XML file, and is skipped. If it is benign, set data.unlabelled=benign."
    return Record(sample.image_path, items=None, problems=[Problem(sample.image_path, message, blocking=False)])


def _read_label_map(path: str) -> dict[str, str]:
    """Return the class names in CVAT's `labelmap.txt`, without "background", by their normalized names."""
    lines = [(line_number, line) for line_number, line in read_lines(path) if not line.startswith("#")]
    has_columns = any(line.count(":") >= 3 for _, line in lines)
    for line_number, line in lines:
        if has_columns and line.count(":") < 3:
            message = f"Expected 'name:color:parts:actions' as in the other lines, got '{line:.80}'."
            raise FileError(path, message, line_number)
    class_names = [line.rsplit(":", 3)[0].strip() for _, line in lines]  # A name may contain colons.
    return {normalize_class_name(name): name for name in class_names if name != "background"}


def _apply_label_maps(records: list[Record], label_maps: Mapping[str, Mapping[str, str]]) -> list[str] | None:
    """Add a problem to `records` for each class that only the label map of another directory has.

    Args:
        records: The records of the dataset.
        label_maps: The result of `_read_label_map` for each directory that has a `labelmap.txt`.

    Returns:
        The classes of all label maps, followed by those that are annotated outside their directories. None if there
        is no label map.
    """
    if not label_maps:
        return None
    class_names: dict[str, str] = {}
    for label_map in label_maps.values():
        class_names |= {key: name for key, name in label_map.items() if key not in class_names}
    directories = [find_nearest_directory(record.label_file or record.image, label_maps) for record in records]
    unmapped_records = (record for record, directory in zip(records, directories, strict=True) if directory is None)
    for name in sorted({annotation.label for record in unmapped_records for annotation in record.items or ()}):
        class_names.setdefault(normalize_class_name(name), name)

    for index, (record, directory) in enumerate(zip(records, directories, strict=True)):
        for annotation in record.items or ():
            key = normalize_class_name(annotation.label)
            if directory is not None and key in class_names and key not in label_maps[directory]:
                message = f"Unknown class '{annotation.label}'. Correct it, or add it to labelmap.txt in {directory}."
                problem = Problem(record.label_file or record.image, message, annotation.line)
                records[index] = records[index]._replace(problems=[*records[index].problems, problem])
    return list(class_names.values())
