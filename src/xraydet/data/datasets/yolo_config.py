"""The dataset YAML of Ultralytics, which Roboflow, CVAT and FiftyOne also write."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from xraydet.data.directories import SPLIT_ALIASES, find_path
from xraydet.data.identity import format_candidates
from xraydet.errors import FileError
from xraydet.files import MAX_TEXT_BYTES, read_bytes, read_yaml

YAML_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")
NULL_SCALARS = ("", "~", "null", "Null", "NULL")
CLASS_KEY_PATTERN = re.compile(rb"^(?:\xef\xbb\xbf)?(?:names|nc) *:", re.MULTILINE)


class Source(NamedTuple):
    """An image directory, an image list or an image, as the dataset states it.

    Attributes:
        split: "train", "val" or "test".
        key: The YAML key, or the name of the list, for error messages.
        path: The path as it is written.
    """

    split: str
    key: str
    path: str


class YoloConfig(NamedTuple):
    """What a dataset states about itself.

    Attributes:
        file: The YAML file, or the dataset directory if there is none.
        sources: The images of the splits. If empty, the dataset is all images in its directory.
        base_path: The value of `path`.
        class_names: The value of `names`, in label order.
        class_count: The value of `nc`.
        keypoint_value_count: The product of `kpt_shape`, or 0.
        is_from_roboflow: Whether the YAML has the key `roboflow`.
    """

    file: Path
    sources: Sequence[Source] = ()
    base_path: str | None = None
    class_names: Sequence[str] | None = None
    class_count: int | None = None
    keypoint_value_count: int = 0
    is_from_roboflow: bool = False


def find_dataset_yaml(directory: Path) -> Path | None:
    """Return the first of `YAML_NAMES` in `directory`, or else its only YAML file with `names` or `nc`, or None.

    Raises:
        FileError: If several files qualify, and none has one of `YAML_NAMES`.
    """
    if path := find_path(directory, *YAML_NAMES):
        return path
    paths = [
        path
        for path in sorted(directory.iterdir())
        if path.suffix.lower() in (".yaml", ".yml")
        and not path.name.startswith(".")
        and CLASS_KEY_PATTERN.search(read_bytes(path, MAX_TEXT_BYTES))
    ]
    if len(paths) > 1:
        names = format_candidates([path.name for path in paths])
        raise FileError(directory, f"It has several dataset YAML files: {names}. Set data.root to one of them.")
    return paths[0] if paths else None


def read_dataset_yaml(path: Path) -> YoloConfig:
    """Read a dataset YAML. Keys match in any letter case. Scalars stay strings, so `no` or `007` can name a class.

    Raises:
        FileError: If a value is invalid, or `nc` contradicts `names`.
    """
    content = read_yaml(path, convert_scalars=False)
    if not isinstance(content, dict):
        raise FileError(path, "A dataset YAML must be a mapping with the keys `names` and `train`.")
    sources = []
    values: dict[str, Any] = {}
    for key, value in content.items():
        if value in NULL_SCALARS:
            continue
        if split := SPLIT_ALIASES.get(key.casefold()):
            entries = value if isinstance(value, list) else [value]
            if not all(isinstance(entry, str) and entry for entry in entries):
                raise FileError(path, f"`{key}` must be a directory, an image list file, an image, or a list of those.")
            sources += [Source(split, key, entry) for entry in entries]
        elif values.setdefault(key.casefold(), value) != value:
            raise FileError(path, f"The key `{key}` is repeated in another letter case. Keep only one.")

    class_names = _parse_class_names(values["names"], path) if "names" in values else None
    class_count = _parse_count(values["nc"], "`nc`", path) if "nc" in values else None
    if class_names and class_count and len(class_names) != class_count:
        raise FileError(
            path, f"`nc` is {class_count}, but `names` has {len(class_names)} classes. Correct one of them."
        )
    base_path = values.get("path")
    if not isinstance(base_path, str | None):
        raise FileError(path, "`path` must be one directory.")
    keypoint_value_count = _count_keypoint_values(values["kpt_shape"], path) if "kpt_shape" in values else 0
    return YoloConfig(path, sources, base_path, class_names, class_count, keypoint_value_count, "roboflow" in values)


def _parse_class_names(names: object, yaml_path: Path) -> list[str]:
    if isinstance(names, dict) and set(names) == {str(label) for label in range(len(names))}:
        names = [names[str(label)] for label in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise FileError(yaml_path, "`names` must be a list of class names, or a mapping from 0, 1, 2, ... to them.")
    return names


def _parse_count(value: object, description: str, yaml_path: Path) -> int:
    match = re.fullmatch(r"([1-9][0-9]{0,4})(\.0*)?", value) if isinstance(value, str) else None
    if match is None:
        raise FileError(yaml_path, f"{description} must be an integer from 1 to 99999.")
    return int(match[1])


def _count_keypoint_values(shape: object, yaml_path: Path) -> int:
    if not isinstance(shape, list) or len(shape) != 2 or shape[1] not in ("2", "3"):
        raise FileError(yaml_path, "`kpt_shape` must be [number of keypoints, 2 or 3].")
    return _parse_count(shape[0], "The number of keypoints in `kpt_shape`", yaml_path) * int(shape[1])
