"""Reader for SIXray: 8,929 positive images, named `P<number>`, and a million benign ones, named `N<number>`."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from xraydet.data.classes import normalize_class_name
from xraydet.data.datasets.labels import build_missing_dataset_error, build_missing_image_record
from xraydet.data.datasets.sixray_lists import OfficialSplits
from xraydet.data.datasets.voc_xml import load_voc_annotations
from xraydet.data.directories import find_path, get_stem, walk_files
from xraydet.data.identity import format_candidates
from xraydet.data.images import IMAGE_SUFFIXES, MAX_IMAGE_BYTES
from xraydet.data.records import Listing, Problem, Record
from xraydet.files import read_bytes
from xraydet.registry import DATASETS

SIXRAY_CLASSES = ("Gun", "Knife", "Wrench", "Pliers", "Scissors")
IMAGE_DIRECTORY_NAMES = ("jpegimage", "jpegimages")
LABEL_DIRECTORY_NAMES = ("Annotation", "Annotations", "positive-Annotation")
LAYOUT = """\
  JPEGImage/P00001.jpg ... N0000001.jpg ...  Annotation/P00001.xml ...  positive-Annotation/P00001.xml ...
  or with the images in directories named 0 to 20 instead of JPEGImage"""


@DATASETS.register("sixray", classes=len(SIXRAY_CLASSES))
def read_sixray(root: Path, *, benign: bool = True, image_set: int | None = None) -> Listing:
    """Read SIXray, without the class Hammer.

    Args:
        root: The directory that contains the annotation directories, and `JPEGImage` or the directories `0` to `20`.
        benign: Whether to include the benign images.
        image_set: A subdirectory of `ImageSet`, such as 10, whose official lists replace the generated 7:2:1 split.
    """
    image_directories = [
        path
        for path in (sorted(root.iterdir()) if root.is_dir() else ())
        if (path.name.isdecimal() or path.name.casefold() in IMAGE_DIRECTORY_NAMES) and path.is_dir()
    ]
    label_directories = [path for name in LABEL_DIRECTORY_NAMES if (path := find_path(root, name))]
    if not image_directories or not label_directories:
        raise build_missing_dataset_error("SIXray", root, LAYOUT, "https://github.com/MeioJane/SIXray")
    label_files_by_stem: dict[str, list[str]] = {}
    for label_file in _walk_directories(label_directories, {".xml"}):
        label_files_by_stem.setdefault(get_stem(label_file), []).append(label_file)

    problems: list[Problem] = []
    walk_images = partial(_walk_directories, image_directories, IMAGE_SUFFIXES)
    records = _iterate_records(walk_images(), label_files_by_stem, include_benign=benign)
    if image_set is not None:
        official_splits = OfficialSplits(root, image_set, include_benign=benign)
        records = official_splits.assign_splits(records, walk_images, problems)
    return Listing(root, records, SIXRAY_CLASSES, problems=problems)


def _walk_directories(directories: Sequence[Path], suffixes: Collection[str]) -> Iterator[str]:
    return chain.from_iterable(walk_files(directory, suffixes) for directory in directories)


def _iterate_records(
    image_paths: Iterator[str], label_files_by_stem: dict[str, list[str]], *, include_benign: bool
) -> Iterator[Record]:
    """Yield the benign images as they are found, so that their paths are not stored, and then the positive ones."""
    positive_paths_by_stem = defaultdict(list)
    for image_path in image_paths:
        stem = get_stem(image_path)
        if stem[0] not in "Nn" or stem in label_files_by_stem:
            positive_paths_by_stem[stem].append(image_path)
        elif include_benign:
            yield Record(image_path)
    for stem, paths in positive_paths_by_stem.items():
        record = _build_positive_record(paths[0], label_files_by_stem.get(stem, []))
        if len(paths) > 1:
            record = record._replace(problems=[*record.problems, _describe_repeated_stem(paths)])
        yield record
    for stem in sorted(label_files_by_stem.keys() - positive_paths_by_stem.keys()):
        yield build_missing_image_record(label_files_by_stem[stem][0])


def _describe_repeated_stem(image_paths: Sequence[str]) -> Problem:
    """Return a warning if the positive images with one stem are identical files, and a blocking problem otherwise."""
    candidates = format_candidates(image_paths)
    if len({read_bytes(path, MAX_IMAGE_BYTES) for path in image_paths}) == 1:
        return Problem(
            image_paths[0], f"Only the first of these identical files is used: {candidates}.", blocking=False
        )
    message = f"Different images have one stem, and would share its annotations: {candidates}. Keep one of them."
    return Problem(image_paths[0], message)


def _build_positive_record(image_path: str, label_files: list[str]) -> Record:
    """Use the label file with the most annotations. If it is valid but has none, mark the image as unlabeled."""
    candidates = [load_voc_annotations(Record(image_path, threat=True), label_file) for label_file in label_files]
    record = max(candidates, key=lambda candidate: len(candidate.items or ()), default=Record(image_path))
    problems = list(record.problems)
    for candidate in candidates:
        if candidate is not record:
            problems += [problem._replace(blocking=False) for problem in candidate.problems]
        if _list_labeled_boxes(candidate) != _list_labeled_boxes(record):
            message = f"The annotations differ from those in {record.label_file}, which are used instead."
            problems.append(Problem(candidate.label_file or image_path, message, blocking=False))

    annotations = []
    for annotation in record.items or ():
        if normalize_class_name(annotation.label) == "hammer":
            message = "The class Hammer is skipped, as in the papers."
            problems.append(Problem(record.label_file or image_path, message, annotation.line, blocking=False))
        else:
            annotations.append(annotation)
    is_unlabeled = not annotations and not any(problem.blocking for problem in problems)
    return record._replace(items=None if is_unlabeled else annotations, problems=problems)


def _list_labeled_boxes(record: Record) -> list[tuple[str, tuple[float, ...]]]:
    """Return the sorted (class name, box) pairs, which can be compared regardless of line numbers."""
    return sorted((annotation.label, annotation.box) for annotation in record.items or ())
