"""Readers for COCO JSON as COCO, Roboflow, CVAT, Label Studio and FiftyOne write it, and for PIDray and CLCXray."""

import glob
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path

from xraydet.data.classes import normalize_class_name
from xraydet.data.datasets.coco_file import CocoFile, parse_coco_file
from xraydet.data.datasets.coco_images import locate_images
from xraydet.data.datasets.labels import build_missing_dataset_error
from xraydet.data.directories import SPLIT_ALIASES, find_path, infer_split_from_path, walk_files
from xraydet.data.identity import format_candidates
from xraydet.data.records import SPLIT_NAMES, Item, Listing, Problem, Record
from xraydet.errors import UserError
from xraydet.files import read_json
from xraydet.registry import DATASETS

NON_DETECTION_PREFIXES = ("captions", "person_keypoints", "image_info", "panoptic", "stuff")
"""File name prefixes of the annotation files of other COCO tasks."""
PIDRAY_SUBSETS = ("easy", "hard", "hidden")
COCO_LAYOUT = """\
  annotations/instances_<split>.json, with images in <split>/ or images/<split>/
  or a JSON file with its images next to it, in images/ or in data/, optionally in a directory for each split
  or set data.root to one annotation file"""
PIDRAY_LAYOUT = """\
  annotations/xray_train.json  annotations/xray_test_{easy,hard,hidden}.json  train/  easy/  hard/  hidden/
  or annotations/{train,test}.json  train/  test/"""
CLCXRAY_LAYOUT = "  annotations/instances_{train,val,test}2017.json  train2017/  val2017/  test2017/"


@DATASETS.register("coco")
def read_coco(root: Path) -> Listing:
    """Read a dataset in the COCO format.

    Args:
        root: A directory, or one annotation file, whose images then make up every split.
    """
    if root.is_file():
        return _build_listing(root.parent, {root: parse_coco_file(read_json(root), root)}, {root: SPLIT_NAMES}, [])
    return _read_directory("COCO-format", root, COCO_LAYOUT)


@DATASETS.register("pidray", classes=12)
def read_pidray(root: Path) -> Listing:
    """Read PIDray. Its easy, hard and hidden test files become subsets of the test split."""
    return _read_directory("PIDray", root, PIDRAY_LAYOUT, "https://github.com/bywang2018/security-dataset")


@DATASETS.register("clcxray", classes=12)
def read_clcxray(root: Path) -> Listing:
    """Read CLCXray, which has the layout of COCO 2017."""
    return _read_directory("CLCXray", root, CLCXRAY_LAYOUT, "https://github.com/GreysonPhoenix/CLCXray")


def _read_directory(dataset_name: str, root: Path, layout: str, source: str | None = None) -> Listing:
    """Read the annotation files whose paths name a split, or all annotation files if none does."""
    problems: list[Problem] = []
    paths = _find_annotation_files(root, problems) if root.is_dir() else []
    if not paths:
        error = build_missing_dataset_error(dataset_name, root, layout, source)
        raise UserError("\n".join(map(str, [error, *problems])))
    paths_by_split: dict[str | None, list[Path]] = {}
    for path in paths:
        paths_by_split.setdefault(_infer_split(path, root, problems), []).append(path)
    if len(paths_by_split) > 1:
        reason = "its path contains no split name (train, val or test)"
        problems += _describe_skipped_files(paths_by_split.pop(None, []), reason)

    coco_files: dict[Path, CocoFile] = {}
    splits_by_path: dict[Path, Sequence[str | None]] = {}
    for split, split_paths in paths_by_split.items():
        for path, coco_file in _parse_annotation_files(split_paths, problems).items():
            coco_files[path] = coco_file
            splits_by_path[path] = (split,)
    return _build_listing(root, coco_files, splits_by_path, problems)


def _find_annotation_files(root: Path, problems: list[Problem]) -> list[Path]:
    """Return the JSON files in `annotations/`, or else in all of `root`. Append to `problems` for the skipped ones."""
    annotation_directory = find_path(root, "annotations")
    paths = []
    if annotation_directory and annotation_directory.is_dir():
        paths = list(map(Path, walk_files(annotation_directory, {".json"})))
    if paths:
        # Unlike a walk, this neither lists deeper image directories nor fails for an unreadable one.
        names = [name for pattern in ("*.json", "*/*.json") for name in glob.glob(pattern, root_dir=root)]
        other_paths = sorted({root / name for name in names if not name.startswith("__MACOSX")} - set(paths))
        problems += _describe_skipped_files(other_paths, f"it is outside {annotation_directory}")
    else:
        paths = list(map(Path, walk_files(root, {".json"})))
    other_task_paths = {path for path in paths if path.name.casefold().startswith(NON_DETECTION_PREFIXES)}
    problems += _describe_skipped_files(sorted(other_task_paths), "its name denotes a COCO task other than detection")
    return [path for path in paths if path not in other_task_paths]


def _describe_skipped_files(paths: Sequence[Path], reason: str) -> list[Problem]:
    """Return one warning for all of `paths`, or none if there are no paths."""
    if not paths:
        return []
    message = f"The file is skipped, because {reason}."
    if len(paths) > 1:
        message += f" The same applies to {format_candidates(list(map(str, paths[1:])))}."
    return [Problem(str(paths[0]), message, blocking=False)]


def _tokenize_stem(path: Path) -> list[str]:
    return re.findall("[a-z]+", path.stem.casefold())


def _infer_split(path: Path, root: Path, problems: list[Problem]) -> str | None:
    """Return the split that the file name contains, or else the one that a parent directory is named after."""
    splits = list(dict.fromkeys(SPLIT_ALIASES[token] for token in _tokenize_stem(path) if token in SPLIT_ALIASES))
    if len(splits) > 1:
        message = f"The file name contains the splits {' and '.join(splits)}. It is read as {splits[0]}."
        problems.append(Problem(str(path), message, blocking=False))
    return splits[0] if splits else infer_split_from_path(str(path), root)


def _parse_annotation_files(paths: Sequence[Path], problems: list[Problem]) -> dict[Path, CocoFile]:
    """Parse the JSON files of one split. Those in another format are skipped with a warning, unless all are."""
    coco_files: dict[Path, CocoFile] = {}
    for path in paths:
        content = read_json(path)
        is_coco = isinstance(content, dict) and ("images" in content or "annotations" in content)
        if is_coco or (path == paths[-1] and not coco_files):
            coco_files[path] = parse_coco_file(content, path)
    skipped_paths = [path for path in paths if path not in coco_files]
    problems += _describe_skipped_files(skipped_paths, "it has neither `images` nor `annotations`")
    return coco_files


def _build_listing(
    root: Path,
    coco_files: Mapping[Path, CocoFile],
    splits_by_path: Mapping[Path, Sequence[str | None]],
    problems: list[Problem],
) -> Listing:
    """Merge annotation files into one listing, in which each image has a record for each split of its file."""
    if root.name.casefold() == "annotations":  # The images are beside that directory.
        root = root.parent
    records_by_path = locate_images({path: coco_file.records for path, coco_file in coco_files.items()}, root)
    records: dict[tuple[str, str | None], Record] = {}  # by image path and split
    for path, file_records in records_by_path.items():
        problems += coco_files[path].problems
        subsets = tuple(dict.fromkeys(token for token in _tokenize_stem(path) if token in PIDRAY_SUBSETS))
        for record in file_records:
            for split in splits_by_path[path]:
                key = (record.image, split)
                record = record._replace(split=split, subsets=subsets)
                records[key] = _merge_duplicate_record(records[key], record) if key in records else record
    return Listing(root, records.values(), _list_class_names(coco_files.values()), problems=problems)


def _list_class_names(coco_files: Iterable[CocoFile]) -> list[str]:
    """Return the class names, ordered by the id in the first file that has them. Non-numeric ids come last."""
    categories: dict[str, tuple[float, str]] = {}  # sort key and spelling, by normalized name
    for coco_file in coco_files:
        for category_id, name in coco_file.categories.items():
            sort_key = float(category_id) if str(category_id).removeprefix("-").isdecimal() else math.inf
            categories.setdefault(normalize_class_name(name), (sort_key, name))
    return [name for _, name in sorted(categories.values(), key=itemgetter(0))]


def _merge_duplicate_record(original: Record, duplicate: Record) -> Record:
    """Merge two records of one image. A second file may repeat an image to add it to a subset."""
    if original.items is None:
        original, duplicate = duplicate, original
    problems = [*original.problems, *duplicate.problems]
    message = f"{duplicate.image} is already listed in {original.label_file} with the id {original.image_id}"
    if duplicate.items is not None and _count_annotations(original) != _count_annotations(duplicate):
        problems.append(Problem(str(duplicate.label_file), f"{message}, and has different annotations. Keep one."))
    elif duplicate.label_file == original.label_file:
        problems.append(Problem(str(duplicate.label_file), f"{message}. It is read once.", blocking=False))
    return original._replace(
        subsets=tuple(dict.fromkeys(original.subsets + duplicate.subsets)),
        threat=original.threat or duplicate.threat or bool(duplicate.items),
        problems=list(dict.fromkeys(problems)),
    )


def _count_annotations(record: Record) -> Counter[Item]:
    return Counter(item._replace(label=normalize_class_name(item.label), area=None) for item in record.items or ())
