"""Readers for the YOLO format as Ultralytics, Roboflow, CVAT, Label Studio, FiftyOne and LabelImg write it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from xraydet.data.datasets.labels import build_missing_dataset_error, build_missing_image_record, load_text_annotations
from xraydet.data.datasets.yolo_classes import ClassLists, MissingClassNamesError
from xraydet.data.datasets.yolo_config import YAML_NAMES, YoloConfig, find_dataset_yaml, read_dataset_yaml
from xraydet.data.datasets.yolo_pairing import DirectoryCache, Pairing, pair_label_files
from xraydet.data.datasets.yolo_rows import RowFormat, parse_row
from xraydet.data.datasets.yolo_sources import ImageCollector, find_list_sources
from xraydet.data.directories import infer_split_from_path, walk_files
from xraydet.data.records import Item, Listing, Problem, Record
from xraydet.errors import FileError, UserError
from xraydet.registry import DATASETS

XPI8_CLASSES = ("kitchen_knife", "knife", "scissors", "screwdriver", "wrench", "gun", "hammer", "lighter")
LAYOUT = """\
  data.yaml, with `names` and the image directories or lists `train`, `val` and `test`
  images/.../<id>.jpg  labels/.../<id>.txt, with lines of: class, center x, center y, width, height, from 0 to 1
  or classes.txt or obj.names instead of data.yaml"""

_RowParser = Callable[[list[str], int], Item]


@DATASETS.register("yolo")
def read_yolo(
    root: Path, *, classes: list[str] | None = None, verify_classes: bool = True, confidence_column: bool = False
) -> Listing:
    """Read a dataset in the YOLO format. An image whose label file is empty or missing is benign.

    Args:
        root: A dataset YAML file, or the dataset directory.
        classes: Class names in label order. They apply if the dataset defines none.
        verify_classes: Whether to refuse `classes` that contradict those of the dataset.
        confidence_column: Whether a confidence follows the coordinates of each row. It is ignored.
    """
    if not root.exists():
        raise build_missing_dataset_error("YOLO-format", root, LAYOUT)
    if not verify_classes:
        return _read_dataset(root, default_names=classes or (), has_confidence=confidence_column)
    return _read_dataset(root, option_names=classes, has_confidence=confidence_column)


@DATASETS.register("xpi8", classes=len(XPI8_CLASSES))
def read_xpi8(root: Path, *, confidence_column: bool = False) -> Listing:
    """Read XPI8 as a YOLO-format dataset, with `XPI8_CLASSES` as the default class names."""
    if not root.exists():
        source = "the authors of the YOLO11-ORS paper, who have not published it"
        raise build_missing_dataset_error("XPI8", root, LAYOUT, source)
    return _read_dataset(root, default_names=XPI8_CLASSES, has_confidence=confidence_column)


def _read_dataset(
    root: Path, *, has_confidence: bool, option_names: Sequence[str] | None = None, default_names: Sequence[str] = ()
) -> Listing:
    root = Path(os.path.abspath(root))
    yaml_path = root if root.is_file() else find_dataset_yaml(root)
    root_directory = yaml_path.parent if yaml_path else root
    config = read_dataset_yaml(yaml_path) if yaml_path else YoloConfig(root)
    cache = DirectoryCache()
    if not config.sources:
        config = config._replace(sources=find_list_sources(str(root_directory), cache))
    class_lists = ClassLists(config, root_directory, option_names, default_names, cache)
    images = ImageCollector(config, root_directory, cache)

    image_paths = dict.fromkeys(path for paths in images.images_by_split.values() for path in paths)
    search_directories = images.list_label_search_directories()
    text_files = (path for directory in search_directories for path in walk_files(directory, {".txt"}))
    pairing = pair_label_files(image_paths, text_files, cache, is_complete=not config.sources)

    row_format = RowFormat(config.keypoint_value_count, has_confidence)
    label_directories = sorted({path.rpartition(os.sep)[0] for path in pairing.label_files.values()})
    if not config.sources:
        parents = {parent for directory in label_directories for parent in images.list_ancestors(directory)}
        for directory in sorted(parents - {str(root_directory)}):
            _require_no_nested_config(directory, root_directory, cache)
    try:
        parsers_by_directory: dict[str, _RowParser] = {
            directory: partial(parse_row, class_lists.find_names(images.list_ancestors(directory)), row_format)
            for directory in label_directories or [str(root_directory)]
        }
    except MissingClassNamesError:
        message = f"{root} defines no class names. Set data.classes=[...], or use this layout:\n{LAYOUT}"
        raise UserError(message) from None

    orphan_splits = _assign_orphan_label_files(pairing.orphan_label_files, images, config, cache)
    problems = [
        *images.problems,
        *class_lists.problems,
        *_describe_unlabeled_images(images, pairing, root_directory),
        *_describe_skipped_label_files(pairing, orphan_splits, root_directory),
    ]
    records = _iterate_records(images, pairing, orphan_splits, parsers_by_directory)
    return Listing(root_directory, records, class_lists.list_names(), problems=problems)


def _require_no_nested_config(directory: str, root_directory: Path, cache: DirectoryCache) -> None:
    """Raise FileError if a subdirectory states keypoints, or splits that its directory names do not imply."""
    names = cache.list_names(directory)
    yaml_name = next((name for name in YAML_NAMES if name in names), None)
    config = read_dataset_yaml(Path(directory, yaml_name)) if yaml_name else YoloConfig(Path(directory))
    implied_splits = [
        (source.split, infer_split_from_path(os.path.join(directory, source.path.lstrip("./"), "_"), root_directory))
        for source in config.sources or find_list_sources(directory, cache)
    ]
    if config.keypoint_value_count or any(split != implied_split for split, implied_split in implied_splits):
        message = (
            f"It defines a dataset with its own splits or keypoints. Set data.root to it, not to {root_directory}."
        )
        raise FileError(config.file, message)


def _assign_orphan_label_files(
    label_files: Sequence[str], images: ImageCollector, config: YoloConfig, cache: DirectoryCache
) -> dict[str, str | None]:
    """Return the split of each of `label_files` whose missing image would be part of the dataset."""
    if not config.sources:
        return {path: infer_split_from_path(path, images.base_directory) for path in label_files}
    splits_by_directory = {
        label_directory: split
        for directory, split in images.splits_by_directory.items()
        for label_directory in cache.list_label_directories(directory)
    }
    splits: dict[str, str | None] = {}
    for path in label_files:
        if split := next(filter(None, (splits_by_directory.get(str(parent)) for parent in Path(path).parents)), None):
            splits[path] = split
    return splits


def _iterate_records(
    images: ImageCollector,
    pairing: Pairing,
    orphan_splits: Mapping[str, str | None],
    parsers_by_directory: Mapping[str, _RowParser],
) -> Iterator[Record]:
    """Yield a record for each split of each image, and for each label file whose image is missing from a split."""
    for split, image_paths in images.images_by_split.items():
        for image_path in image_paths:
            if label_file := pairing.label_files.get(image_path):
                parse_line = parsers_by_directory[label_file.rpartition(os.sep)[0]]
                yield load_text_annotations(Record(image_path, split=split, relative=True), label_file, parse_line)
            elif list_path := images.missing_images.get(image_path):
                yield Record(image_path, split=split, label_file=list_path)  # Validation reports it as missing.
            elif problem := pairing.problems.get(image_path):
                yield Record(image_path, split=split, threat=True, problems=[problem])
            else:
                yield Record(image_path, split=split)
    for label_file, split in orphan_splits.items():
        yield build_missing_image_record(label_file, split)


def _describe_unlabeled_images(images: ImageCollector, pairing: Pairing, root_directory: Path) -> Iterator[Problem]:
    """Yield a problem for each split that has images without label files."""
    for split, image_paths in images.images_by_split.items():
        unlabeled_paths = [
            path
            for path in image_paths
            if path not in pairing.label_files and path not in pairing.problems and path not in images.missing_images
        ]
        if not unlabeled_paths:
            continue
        noun = f"{split} images" if split else "images"
        summary = f"{len(unlabeled_paths):,} {noun}, such as {unlabeled_paths[0]}, have no label file"
        if any(path in pairing.label_files or path in pairing.problems for path in image_paths):
            yield Problem(str(root_directory), f"{summary}, so they are treated as benign.", blocking=False)
        else:
            message = (
                f"All {summary}, which would make them benign. Label files belong in a `labels` directory that "
                "mirrors `images`. If all images are benign, add one empty label file."
            )
            yield Problem(str(root_directory), message, blocking=split != "test")


def _describe_skipped_label_files(
    pairing: Pairing, orphan_splits: Mapping[str, str | None], root_directory: Path
) -> Iterator[Problem]:
    """Yield warnings about the label files that belong to no split."""
    orphan_files = [path for path in pairing.orphan_label_files if path not in orphan_splits]
    for paths, cause in ((orphan_files, "have no image"), (pairing.unused_label_files, "have an image in no split")):
        if paths:
            message = f"{len(paths):,} label files, such as {paths[0]}, {cause}, and are skipped."
            yield Problem(str(root_directory), message, blocking=False)
