"""Matching of classes by name, regardless of their order and letter case, and the application of `data.class_map`."""

import logging
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xraydet.config.data import DataConfig
from xraydet.errors import UserError, format_suggestions

DROPPED_LABEL = -1
"""The label of a class that `data.class_map` drops."""

ClassMap = Mapping[str, str | None]
"""The new name for each normalized class name, or None if the class is dropped. Other classes keep their names."""

logger = logging.getLogger(__name__)


def normalize_class_name(name: str) -> str:
    """Return the key by which class names are compared: case-folded, without surrounding whitespace."""
    return name.strip().casefold()


def build_class_index(class_names: Sequence[str]) -> dict[str, int]:
    """Map each normalized class name to its label, which is its index in `class_names`.

    Raises:
        UserError: If two normalized names are equal.
    """
    class_index = {normalize_class_name(name): label for label, name in enumerate(class_names)}
    if len(class_index) < len(class_names):
        raise UserError(f"Two class names are equal, ignoring letter case: {', '.join(class_names)}. Rename one.")
    return class_index


class DatasetClasses(NamedTuple):
    """The classes of a dataset, before and after `data.class_map`.

    Attributes:
        names: The class names after the mapping, in label order.
        source_names: The class names that the label files may use.
        labels_by_key: The label, or `DROPPED_LABEL`, for each of `source_names` in normalized form.
        class_map: `data.class_map` with normalized keys.
    """

    names: list[str]
    source_names: list[str]
    labels_by_key: dict[str, int]
    class_map: ClassMap

    def get_label(self, source_name: str) -> int | None:
        """Return the label for a name in a label file: `DROPPED_LABEL` if it is dropped, and None if it is unknown."""
        return self.labels_by_key.get(normalize_class_name(source_name))


def collect_class_names(spellings: Iterable[str]) -> list[str]:
    """Return the distinct class names among `spellings` in alphabetical order, with one spelling for each."""
    class_names: dict[str, str] = {}
    for spelling in sorted({spelling.strip() for spelling in spellings}):
        class_names.setdefault(normalize_class_name(spelling), spelling)
    return [class_names[key] for key in sorted(class_names)]


def normalize_class_map(class_map: Mapping[str, str | None] | None) -> dict[str, str | None]:
    """Return the value of `data.class_map` with normalized keys.

    Raises:
        UserError: If two normalized keys are equal.
    """
    class_map = class_map or {}
    normalized_map = {normalize_class_name(name): new_name for name, new_name in class_map.items()}
    if len(normalized_map) < len(class_map):
        raise UserError(f"data.class_map names a class twice, ignoring letter case: {', '.join(class_map)}.")
    return normalized_map


def compose_class_maps(
    first: Mapping[str, str | None], second: Mapping[str, str | None] | None
) -> dict[str, str | None]:
    """Return the value of `data.class_map` that applies `first` and then `second`. A key of both follows `second`."""
    second_map = normalize_class_map(second)
    class_map = {
        name: new_name and second_map.get(normalize_class_name(new_name), new_name)
        for name, new_name in first.items()
        if normalize_class_name(name) not in second_map
    }
    return class_map | dict(second or {})


def build_dataset_classes(
    declared_names: Sequence[str] | None, annotated_names: Sequence[str], config: DataConfig
) -> DatasetClasses:
    """Rename, merge and drop the classes of a dataset. A merged class takes the index of its first member.

    Args:
        declared_names: The reader's class list. If it is empty or None, `annotated_names` is used.
        annotated_names: The names in the label files. One that is not declared is known only if the map has it.
        config: Provides `class_map` and `predicted_classes`.

    Raises:
        UserError: If two names are equal, or the map has an unknown name or drops every class.
    """
    class_map = normalize_class_map(config.class_map)
    source_names = list(declared_names or annotated_names)
    undeclared_keys = class_map.keys() - build_class_index(source_names).keys()
    source_names += [name for name in annotated_names if normalize_class_name(name) in undeclared_keys]
    _validate_mapped_names(config, source_names)

    names: list[str] = []
    labels_by_new_key: dict[str, int] = {}
    labels_by_key = {}
    for source_name in source_names:
        key = normalize_class_name(source_name)
        new_name = class_map.get(key, source_name)
        if new_name is None:
            labels_by_key[key] = DROPPED_LABEL
            continue
        labels_by_key[key] = labels_by_new_key.setdefault(normalize_class_name(new_name), len(names))
        if labels_by_key[key] == len(names):
            names.append(new_name)
    if not names:
        raise UserError(f"data.class_map drops every class of the dataset: {', '.join(source_names)}. Keep one.")
    return DatasetClasses(names, source_names, labels_by_key, class_map)


def _validate_mapped_names(config: DataConfig, source_names: Sequence[str]) -> None:
    """Require each key of `config.class_map` to be a class of the dataset or one of `config.predicted_classes`."""
    known_names = collect_class_names([*source_names, *(config.predicted_classes or ())])
    known_keys = set(map(normalize_class_name, known_names))
    unknown_names = [name for name in config.class_map or () if normalize_class_name(name) not in known_keys]
    if not unknown_names:
        return
    if config.predicted_classes is not None:
        name = unknown_names[0]
        raise UserError(f"data.class_map has the unknown class '{name}'. {format_suggestions(name, known_names)}")
    logger.warning(
        "These keys of data.class_map apply only to predictions: %s. The dataset's classes are: %s.",
        ", ".join(unknown_names),
        ", ".join(source_names),
    )


def map_class_indices(
    source_class_names: Sequence[str],
    source_name: str,
    dataset_class_names: Sequence[str],
    *,
    partial: bool = False,
    class_map: ClassMap | None = None,
) -> np.ndarray:
    """Map the labels of a model or a predictions file to the labels of a dataset.

    Args:
        source_class_names: The K class names of the source, in label order.
        source_name: Identifies the source in the error message, such as "the model".
        dataset_class_names: The class names of the dataset, in label order.
        partial: Whether the source may have only a subset of the dataset's classes.
        class_map: `Split.class_map`. It applies to the source's classes that are not among `dataset_class_names`, so
            the classes of a model that was trained with it are not mapped a second time. Pass the result and the
            detections to `relabel_detections`.

    Returns:
        int64 [K], the dataset's label for each label of the source, or `DROPPED_LABEL`.

    Raises:
        UserError: If the classes do not match.
    """
    class_index = build_class_index(dataset_class_names)
    labels = []
    unmatched_names = []
    for name in source_class_names:
        key = normalize_class_name(name)
        new_name = name if key in class_index else (class_map or {}).get(key, name)
        if new_name is None:
            labels.append(DROPPED_LABEL)
        elif normalize_class_name(new_name) in class_index:
            labels.append(class_index[normalize_class_name(new_name)])
        else:
            unmatched_names.append(name)
    if not partial:
        build_class_index(source_class_names)
        unmatched_names += [name for label, name in enumerate(dataset_class_names) if label not in labels]
    if unmatched_names:
        remedy = "Set data to the matching dataset, or rename the classes."
        if class_map is not None:
            entries = ",".join(f"{name}:null" for name in unmatched_names)
            remedy = (
                "Set data to the matching dataset, or give each unmatched class of either side a new name, or null "
                f"to drop it, in {shlex.quote(f'+data.class_map={{{entries}}}')}"
            )
        raise UserError(
            f"The classes of {source_name} do not match those of the dataset.\n"
            f"  {source_name}: {', '.join(source_class_names)}\n"
            f"  the dataset: {', '.join(dataset_class_names)}\n"
            f"Order and letter case are ignored. {remedy}"
        )
    return np.array(labels, np.int64)
