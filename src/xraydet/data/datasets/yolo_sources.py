"""Resolution of a YOLO dataset's directories, image lists and images to the images of each split."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from xraydet.data.datasets.labels import may_contain_annotations
from xraydet.data.datasets.yolo_config import Source, YoloConfig
from xraydet.data.datasets.yolo_pairing import ANY_IMAGE_SUFFIXES, DirectoryCache
from xraydet.data.directories import SPLIT_ALIASES, get_stem, infer_split_from_path, walk_files
from xraydet.data.identity import ImageResolver, format_candidates
from xraydet.data.images import IMAGE_SUFFIXES, NON_DICOS_SUFFIXES
from xraydet.data.records import Problem
from xraydet.errors import FileError
from xraydet.files import read_lines

ANNOTATION_DIRECTORY_NAMES = ("labels", "label", "annotations", "annotation")


def find_list_sources(directory: str, cache: DirectoryCache) -> list[Source]:
    """Return the lists in `directory`, such as `train.txt`. The label file of an image named `train` is not one."""
    return [
        Source(SPLIT_ALIASES[stem.casefold()], name, name)
        for stem, names in sorted(cache.index_names(directory, frozenset({".txt"})).items())
        if stem.casefold() in SPLIT_ALIASES
        for name in names
        if not may_contain_annotations(os.path.join(directory, name), if_empty=True, if_unreadable=False)
    ]


class ImageCollector:
    """Collects the images of each split.

    Args:
        config: States the sources.
        root_directory: The directory of the dataset YAML, or the dataset directory.
        cache: Lists the directories.

    Attributes:
        base_directory: The directory against which the sources are resolved.
        images_by_split: The distinct image paths of each split. None is the key for those without a split.
        missing_images: The list that refers to each image that does not exist.
        splits_by_directory: The split of each source that is a directory.
        problems: The errors and warnings about the sources.

    Raises:
        FileError: If a source is ambiguous, or a list cannot be read.
    """

    def __init__(self, config: YoloConfig, root_directory: Path, cache: DirectoryCache) -> None:
        self._config = config
        self._root_directory = root_directory
        self._cache = cache
        self.base_directory = self._select_base_directory()
        self.images_by_split: dict[str | None, dict[str, None]] = {}
        self.missing_images: dict[str, str] = {}
        self.splits_by_directory: dict[str, str] = {}
        self.problems: list[Problem] = []
        for source in config.sources:
            self._add_source(source)
        if not config.sources:
            self._add_all_images()

    def list_label_search_directories(self) -> list[str]:
        """Return the directory trees in which a label file is expected to belong to an image of the dataset."""
        if not self._config.sources or self._config.file.is_dir():
            return [str(self.base_directory)]
        # A YAML's directory may also hold unrelated text files, such as predictions.
        search_directories = dict.fromkeys(self.splits_by_directory)
        image_directories = {
            path.rpartition(os.sep)[0] for images in self.images_by_split.values() for path in images
        } | self.splits_by_directory.keys()
        parents = {parent for directory in image_directories for parent in self.list_ancestors(directory)}
        for directory in sorted(image_directories):
            label_directories = self._cache.list_label_directories(directory)
            if len(label_directories) > 1 or Path(directory) != self.base_directory:
                search_directories[label_directories[0]] = None
        for parent in sorted(parents):
            for name in sorted(self._cache.list_names(parent)):
                if name.casefold() in ANNOTATION_DIRECTORY_NAMES:
                    search_directories[os.path.join(parent, name)] = None
        return [
            directory
            for directory in search_directories
            if os.path.isdir(directory) and not any(str(path) in search_directories for path in Path(directory).parents)
        ]

    def list_ancestors(self, directory: str) -> list[str]:
        """Return `directory` and its parents, up to the top directory of the dataset that contains it."""
        paths = [Path(directory), *Path(directory).parents]
        for index, path in enumerate(paths):
            if path in (self.base_directory, self._root_directory):
                return list(map(str, paths[: index + 1]))
        # A source outside the base directory is a dataset that begins at the parent of `images` or `labels`.
        index = next((index + 1 for index, path in enumerate(paths) if path.name.lower() in ("images", "labels")), 0)
        return list(map(str, paths[: index + 1]))

    def _select_base_directory(self) -> Path:
        """Return the first candidate for `path` that contains a source. A moved dataset keeps an outdated `path`."""
        root_directory = self._root_directory
        if self._config.base_path is None:
            return root_directory
        base_path = os.path.expanduser(self._config.base_path.replace("\\", "/"))
        # Ultralytics resolves `path` against the working directory, and then against its directory of datasets.
        candidates = [
            root_directory / base_path,
            root_directory,
            Path.cwd() / base_path,
            root_directory.parent / base_path,
        ]
        candidates = [Path(os.path.normpath(path)) for path in candidates]
        for candidate in candidates:
            paths = (path for source in self._config.sources for path in _list_variants(source.path, [candidate]))
            if any(map(os.path.exists, paths)):
                return candidate
        return candidates[0] if self._config.sources else root_directory

    def _add_all_images(self) -> None:
        splits_by_directory: dict[str, str | None] = {}
        for image_path in self._walk_images(str(self.base_directory)):
            directory = image_path.rpartition(os.sep)[0]
            if directory not in splits_by_directory:
                splits_by_directory[directory] = infer_split_from_path(image_path, self.base_directory)
            self.images_by_split.setdefault(splits_by_directory[directory], {})[image_path] = None

    def _add_source(self, source: Source) -> None:
        path = self._resolve_source(source)
        if os.path.isdir(path):
            self.splits_by_directory[path] = source.split
            image_paths = self._walk_images(path)
        elif path[path.rfind(".") :].lower() in ANY_IMAGE_SUFFIXES:
            image_paths = [path]
            if not os.path.exists(path):
                self.missing_images[path] = str(self._config.file)
        else:
            image_paths = self._read_list(path) if os.path.exists(path) else []

        if not image_paths:
            # Roboflow's YAML has all three keys even if the export lacks a split.
            is_optional = source.split == "test" or (source.split == "val" and self._config.is_from_roboflow)
            is_only_source = sum(other.split == source.split for other in self._config.sources) == 1
            cause = "has no images" if os.path.exists(path) else "does not exist"
            message = f"`{source.key}` refers to {path}, which {cause}. Correct or remove the entry."
            self.problems.append(
                Problem(str(self._config.file), message, blocking=not (is_optional and is_only_source))
            )
        images = self.images_by_split.setdefault(source.split, {})
        expected_count = len(images) + len(image_paths)
        images.update(dict.fromkeys(image_paths))
        if repeat_count := expected_count - len(images):
            message = f"It repeats {repeat_count:,} images of the {source.split} split. Each image is used once."
            self.problems.append(Problem(path, message, blocking=False))

    def _resolve_source(self, source: Source) -> str:
        candidates = _list_variants(source.path, [self.base_directory])
        paths = list(filter(os.path.exists, candidates))
        if source.path.startswith("../"):
            if self._config.is_from_roboflow:
                return (paths or candidates)[-1]
            if len(paths) > 1 and not os.path.samefile(*paths):
                message = f"`{source.key}` may refer to {paths[0]} or to {paths[1]}. Use an absolute path."
                raise FileError(self._config.file, message)
        return (paths or candidates)[0]

    def _walk_images(self, directory: str) -> list[str]:
        """Return the images in a tree, without the originals, such as `a.dcm`, of images that have been converted."""
        image_paths = []
        original_paths = []
        preferred_suffixes = tuple(NON_DICOS_SUFFIXES)
        for path in walk_files(directory, ANY_IMAGE_SUFFIXES):
            is_preferred = path.lower().endswith(preferred_suffixes)
            if is_preferred or get_stem(path) not in self._cache.index_names(os.path.dirname(path), NON_DICOS_SUFFIXES):
                image_paths.append(path)
            else:
                original_paths.append(path)
        if original_paths:
            message = (
                f"{len(original_paths):,} files of another image type, such as {original_paths[0]}, are skipped "
                "in favor of the images with the same stem."
            )
            self.problems.append(Problem(directory, message, blocking=False))
        return image_paths

    def _read_list(self, list_path: str) -> list[str]:
        """Return the image of each line, which is relative to the list or to the dataset."""
        lines = list(read_lines(list_path))
        base_directories = [Path(list_path).parent, self.base_directory, self._root_directory]
        candidates_by_prefix: dict[str, list[tuple[str, frozenset[str]]]] = {}
        image_paths = []
        missing_paths = []
        for _, entry in lines:
            prefix, separator, name = entry.replace("\\", "/").rpartition("/")
            prefix += separator
            if prefix not in candidates_by_prefix:
                directories = _list_variants(prefix, base_directories)
                candidates = [(os.path.join(path, ""), self._cache.list_names(path)) for path in directories]
                candidates_by_prefix[prefix] = [candidate for candidate in candidates if candidate[1]] or candidates
            for directory, names in candidates_by_prefix[prefix]:
                if name in names:
                    image_paths.append(directory + name)
                    break
            else:
                image_paths.append(candidates_by_prefix[prefix][0][0] + name)
                missing_paths.append(image_paths[-1])
        if lines and len(missing_paths) == len(lines) and (moved_paths := self._resolve_by_suffix(list_path, lines)):
            return moved_paths
        self.missing_images |= dict.fromkeys(missing_paths, list_path)
        return image_paths

    def _resolve_by_suffix(self, list_path: str, lines: Iterable[tuple[int, str]]) -> list[str] | None:
        """Resolve a list of file names, or of paths from another machine. Return None if a line matches no image."""
        files, resolver = self._image_index
        image_paths = []
        for line_number, entry in lines:
            indices = resolver.find_indices(entry, strict=True)
            if not indices:
                return None
            if len(indices) > 1:
                candidates = format_candidates([files[index] for index in indices])
                message = f"'{entry}' matches several images: {candidates}. Use the path relative to the list."
                raise FileError(list_path, message, line_number)
            image_paths.append(os.path.normpath(os.path.join(self.base_directory, files[indices[0]])))
        message = f"Its paths do not exist as written, and are matched to images such as {image_paths[0]}."
        self.problems.append(Problem(list_path, message, blocking=False))
        return image_paths

    @cached_property
    def _image_index(self) -> tuple[list[str], ImageResolver]:
        prefix = os.path.join(self.base_directory, "")
        paths = walk_files(self.base_directory, IMAGE_SUFFIXES)
        files = [path.removeprefix(prefix).replace(os.sep, "/") for path in paths]
        return files, ImageResolver(files)


def _list_variants(entry: str, base_directories: Sequence[Path]) -> list[str]:
    """Return the paths that `entry` may denote, with the literal ones first.

    Roboflow writes `../train/images` for `train/images`, and CVAT writes `data/x` for `x`.
    """
    entry = entry.replace("\\", "/")
    variants = (entry, entry.removeprefix("../"), entry.removeprefix("data/"))
    paths = (os.path.normpath(os.path.join(base, variant)) for variant in variants for base in base_directories)
    return list(dict.fromkeys(paths))
