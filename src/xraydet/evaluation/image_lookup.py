"""Resolving the file names and image ids in a predictions file to the images of a split."""

import logging
import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

from xraydet.data.directories import SPLIT_ALIASES, get_stem
from xraydet.data.identity import ImageResolver, format_candidates, normalize_reference
from xraydet.data.images import IMAGE_SUFFIXES
from xraydet.data.split import Split
from xraydet.errors import FileError

ImageId = int | str
ImageIdKind = Literal["auto", "dataset", "stem"]
ImageReference = tuple[ImageId, str | None]
"""The `image_id` and the optional `file_name` of a COCO result."""

log = logging.getLogger(__name__)


class ImageLookup:
    """Resolves references to the images of a split. One that matches no image, or several, raises FileError.

    Args:
        split: The split to search.
        predictions_path: The file that errors refer to.
    """

    def __init__(self, split: Split, predictions_path: Path) -> None:
        self._split = split
        self._predictions_path = predictions_path
        self._files = list(map(_compose_accents, split.files))
        self._resolver = ImageResolver(self._files)

    def resolve_file(self, file: str) -> int:
        """Return the index of the image at `file`, a path that may have more or fewer leading directories."""
        return self._require_single_index(self._find_by_path(file), file)

    def resolve_references(
        self, references: Collection[ImageReference], id_kind: ImageIdKind
    ) -> dict[ImageReference, int]:
        """Return the image index for each of the distinct `references` of a list of COCO results.

        A `file_name` identifies the image. Without one, the ids are either all the dataset's own or all stems, as
        `id_kind` says.
        """
        named_references = [(image_id, file) for image_id, file in references if file is not None]
        index_by_id = self._resolve_image_ids([image_id for image_id, file in references if file is None], id_kind)
        indices: dict[ImageReference, int] = {(image_id, None): index for image_id, index in index_by_id.items()}
        # Ultralytics omits all directories, so its `a.png` may be any image of that name.
        has_paths = any("/" in normalize_reference(file) for _, file in named_references)
        file_by_index: dict[int, str] = {}
        for image_id, file in named_references:
            candidates = self._find_by_path(file) if has_paths else self._find_by_name(file)
            if len(candidates) > 1 and not _is_stem_of(image_id, file):
                matches = self._indices_by_id.get(str(image_id)) or self._find_by_stem(image_id)
                candidates = [index for index in candidates if index in matches] or candidates
            index = self._require_single_index(candidates, file)
            other_file = file_by_index.setdefault(index, file)
            if normalize_reference(other_file) != normalize_reference(file):
                raise FileError(
                    self._predictions_path,
                    f"Both '{other_file}' and '{file}' match the scan {self._files[index]}. "
                    f"Keep only the results for the {self._split.name} split.",
                )
            indices[image_id, file] = index
        return indices

    def _resolve_image_ids(self, image_ids: Sequence[ImageId], id_kind: ImageIdKind) -> dict[ImageId, int]:
        """Interpret `image_ids` as the dataset's ids or as stems, whichever leaves none of them without an image."""
        by_id = {image_id: self._indices_by_id.get(str(image_id), []) for image_id in image_ids}
        by_stem = {image_id: self._find_by_stem(image_id) for image_id in image_ids}
        if id_kind != "auto":
            matches = by_id if id_kind == "dataset" else by_stem
            return {key: self._require_single_index(matches[key], key) for key in image_ids}
        are_ids = all(by_id.values())
        are_stems = all(by_stem.values())
        if not are_ids and not are_stems:
            # An id that fails in the more successful interpretation is the one to report.
            are_ids = sum(map(bool, by_id.values())) > sum(map(bool, by_stem.values()))
        conflicts = (key for key in image_ids if by_id[key] and by_stem[key] and by_id[key] != by_stem[key])
        conflict = next(conflicts, None)
        if conflict is not None and are_ids and are_stems:
            description = self._describe_conflict(conflict, by_id, by_stem)
            raise FileError(self._predictions_path, f"{description} Add image_ids=dataset or image_ids=stem.")
        matches = by_id if are_ids else by_stem
        indices = {key: self._require_single_index(matches[key], key) for key in image_ids}
        if conflict is not None:
            log.warning(
                "The image ids are read as %s, because only then do all of them match a scan. %s",
                "the dataset's ids" if are_ids else "file stems",
                self._describe_conflict(conflict, by_id, by_stem),
            )
        return indices

    def _describe_conflict(
        self, image_id: ImageId, by_id: Mapping[ImageId, list[int]], by_stem: Mapping[ImageId, list[int]]
    ) -> str:
        return (
            f"The image_id {image_id} is the dataset's id of {self._format_files(by_id[image_id])}, "
            f"and the stem of {self._format_files(by_stem[image_id])}."
        )

    def _find_by_path(self, file: str) -> list[int]:
        reference = _compose_accents(normalize_reference(file))
        # `predict source=val` writes `a.png` for `val/a.png`, even if there is also `val/b/a.png`.
        for path in (reference, posixpath.join(self._common_directory, reference)):
            indices = self._resolver.find_indices(path, strict=True)
            if len(indices) == 1 and self._files[indices[0]] == path:
                return indices
        indices = self._resolver.find_indices(reference, strict=True)
        if indices:
            return indices
        return [index for index in self._resolver.find_indices(reference) if self._may_be_copy(reference, index)]

    def _may_be_copy(self, reference: str, index: int) -> bool:
        """Return whether `reference`, which has other directories, may be a copy of the image at `index`.

        It is another image if it names another split, or another directory of this split.
        """
        file = self._files[index]
        directory_splits = _infer_splits(reference)
        if directory_splits and not directory_splits & {self._split.name, *_infer_splits(file)}:
            return False
        parent_name = _get_parent_name(reference)
        return parent_name in (_get_parent_name(file), *SPLIT_ALIASES) or parent_name not in self._parent_names

    def _find_by_name(self, file_name: str) -> list[int]:
        """Return the images with `file_name` in any directory, or else those with its stem."""
        file_name = _compose_accents(normalize_reference(file_name))
        indices = self._indices_by_stem.get(get_stem(file_name), [])
        named_indices = [index for index in indices if posixpath.basename(self._files[index]) == file_name]
        return named_indices or self._indices_by_stem.get(file_name) or indices

    def _find_by_stem(self, image_id: ImageId) -> list[int]:
        """Return the images that `image_id` denotes as a stem, as a path without its suffix, or as a path."""
        if isinstance(image_id, int):
            return self._indices_by_stem.get(image_id, [])
        reference = _compose_accents(normalize_reference(image_id))
        name = posixpath.basename(reference)
        if name not in self._indices_by_stem and posixpath.splitext(name)[1].lower() not in IMAGE_SUFFIXES:
            return []
        if "/" in reference:
            return self._find_by_path(reference)
        return self._indices_by_stem.get(name) or self._find_by_name(name)

    @cached_property
    def _indices_by_stem(self) -> dict[ImageId, list[int]]:
        indices: dict[ImageId, list[int]] = defaultdict(list)
        for index, file in enumerate(self._files):
            stem = get_stem(file)
            indices[stem].append(index)
            if stem.isdecimal():  # Ultralytics writes the stem 009005 as the number 9005.
                indices[int(stem)].append(index)
        return indices

    @cached_property
    def _indices_by_id(self) -> dict[str, list[int]]:
        """The images for the text of each of the dataset's ids. An id may occur once in each annotation file."""
        indices = defaultdict(list)
        for index, image_id in enumerate(self._split.image_ids or ()):
            indices[str(image_id)].append(index)
        return indices

    @cached_property
    def _parent_names(self) -> set[str]:
        return set(map(_get_parent_name, self._files))

    @cached_property
    def _common_directory(self) -> str:
        return posixpath.dirname(os.path.commonprefix(self._files))  # noqa: RUF071

    def _format_files(self, indices: Iterable[int]) -> str:
        return format_candidates([self._files[index] for index in indices])

    def _require_single_index(self, indices: Sequence[int], name: ImageId) -> int:
        if len(indices) == 1:
            return indices[0]
        if indices:
            message = (
                f"The {self._split.name} split has several scans called '{name}': {self._format_files(indices)}. "
                "Give each entry its scan's path, as file_name in COCO results, or evaluate these scans separately."
            )
        else:
            message = f"The {self._split.name} split has no scan called '{name}'. Check the options data and split."
        raise FileError(self._predictions_path, message)


def _compose_accents(path: str) -> str:
    return unicodedata.normalize("NFC", path)  # macOS decomposes accented letters in file names.


def _get_parent_name(path: str) -> str:
    return posixpath.basename(posixpath.dirname(path))


def _infer_splits(path: str) -> set[str]:
    """Return the splits that the directories in `path` are named after."""
    return {SPLIT_ALIASES[name] for name in path.casefold().split("/")[:-1] if name in SPLIT_ALIASES}


def _is_stem_of(image_id: ImageId, file: str) -> bool:
    """Return whether `image_id` may be derived from the stem of `file`, and so does not distinguish images."""
    stem = get_stem(file)
    return image_id == stem or (stem.isdecimal() and image_id == int(stem))
