"""The files that `source` names. Each is a scan, unless it is a known companion or the output of a command."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path

from xraydet.data.dicos.bags import has_non_dicos_suffix
from xraydet.data.dicos.parser import is_threat_report, read_dicos_header
from xraydet.data.images import IMAGE_SUFFIXES
from xraydet.engine.run_directory import list_output_patterns
from xraydet.errors import UserError

COMPANION_SUFFIXES = frozenset(
    {".txt", ".xml", ".json", ".jsonl", ".yaml", ".yml", ".csv", ".tsv", ".names", ".cache", ".md", ".log"}
    | {".pt", ".onnx", ".engine", ".py", ".sh"}
)
METADATA_FILE_NAMES = frozenset(
    {".ds_store", ".localized", "thumbs.db", "ehthumbs.db", "desktop.ini", ".directory"}
    | {".gitkeep", ".gitignore", ".gitattributes", "readme", "license", "obj.data"}
)
METADATA_DIRECTORY_NAMES = frozenset(
    {"__macosx", ".appledouble", ".spotlight-v100", ".fseventsd", ".trashes", "system volume information"}
    | {"$recycle.bin", "lost+found", "@eadir", ".git", ".ipynb_checkpoints", "__pycache__"}
)
MAX_CACHED_DIRECTORIES = 1024
IMAGE_SIGNATURE_PATTERN = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n\x1a\n|II[*+]\0|MM\0[*+]|BM|RIFF.{4}WEBP", re.DOTALL)
"""The first bytes of JPEG, PNG, TIFF, BigTIFF, BMP and WebP files."""


class Sources:
    """The scans in files, directories and glob patterns, listed once.

    A file of unknown type, a dangling link and a directory that cannot be listed all count as scans, so that they are
    reported as errors.

    Args:
        patterns: The value of `source`.
        output_directory: The directory that will contain `images/`.
        is_watched: Whether scans are expected to arrive later, so that a pattern needs only its directory now.

    Attributes:
        root_directories: For each absolute pattern, the deepest directory that contains all its matches.
        base_directory: The common directory of these.
        files: The absolute paths of the scans.
        skipped_counts: The number of other files, under `companions` and `earlier_output`.
    """

    def __init__(self, patterns: Sequence[str], output_directory: Path, *, is_watched: bool = False) -> None:
        if not patterns:
            raise UserError("source is empty. It takes a file, a directory or a glob pattern.")
        patterns = [os.path.abspath(os.path.expanduser(pattern)) for pattern in patterns]
        self.root_directories = {pattern: _get_root_directory(pattern) for pattern in patterns}
        self.base_directory = os.path.commonpath(list(self.root_directories.values()))
        self.picture_directory = output_directory.absolute() / "images"
        self._get_output_patterns = lru_cache(MAX_CACHED_DIRECTORIES)(list_output_patterns)
        kinds: dict[str, str] = {}
        for pattern, root in self.root_directories.items():
            pattern_kinds = {path: self._classify_file(path, pattern) for path in _iterate_matches(pattern)}
            if is_watched and not os.path.isdir(root):
                raise UserError(f"There is no directory {root} to watch. Create or mount it first.")
            if not is_watched and "scans" not in pattern_kinds.values():
                raise UserError(f"There is no image at {pattern}. source takes a file, a directory or a glob pattern.")
            kinds |= {path: kind for path, kind in pattern_kinds.items() if kinds.get(path) != "scans"}
        self.files = [path for path, kind in kinds.items() if kind == "scans"]
        counts = Counter(kinds.values())
        self.skipped_counts = {kind: counts[kind] for kind in ("companions", "earlier_output")}

    @cached_property
    def image_files(self) -> list[str]:
        """The regular files among `files` that have an image's suffix or, as in `scan.raw`, an image's signature."""
        return [file for file in self.files if os.path.isfile(file) and _is_image_file(file)]

    def get_relative_name(self, file: str) -> str:
        """Return the path of `file` from the common directory of all sources, which is unique among them."""
        return Path(file).relative_to(self.base_directory).as_posix()

    def get_picture_path(self, file: str, version: int = 1) -> Path:
        """Return the path for a drawn copy of `file`. `.png` is appended unless it is a JPEG or PNG file.

        A file that was replaced has a `version` above 1, and its picture a name such as `a.jpg.v2.jpg`.
        """
        name = self.get_relative_name(file)
        suffix = os.path.splitext(name)[1]
        has_picture_suffix = suffix.lower() in (".jpg", ".jpeg", ".png")
        if version > 1:
            name += f".v{version}{suffix if has_picture_suffix else ''}"
        return self.picture_directory / (name if has_picture_suffix else f"{name}.png")

    def list_paths(self) -> Iterator[str]:
        """Yield the files that the patterns match now, of any kind."""
        for pattern in self.root_directories:
            yield from _iterate_matches(pattern)

    def is_scan(self, path: str) -> bool:
        """Return whether a listing would put the absolute `path` into `files`."""
        return any(
            _is_match(path, pattern, root) and self._classify_file(path, pattern) == "scans"
            for pattern, root in self.root_directories.items()
        )

    def _classify_file(self, path: str, pattern: str) -> str:
        """Return "scans", "companions" or "earlier_output" for a match of `pattern`."""
        if path == pattern:  # a file that is named explicitly
            return "scans"
        root = self.root_directories[pattern]
        parts = path[len(root) :].strip(os.sep).split(os.sep)
        if not METADATA_DIRECTORY_NAMES.isdisjoint(map(str.casefold, parts)):
            return "companions"
        if not os.path.exists(path) or os.path.isdir(path):
            return "scans"
        for depth in range(len(parts)):
            patterns = self._get_output_patterns(os.path.join(root, *parts[:depth]))
            if any(fnmatchcase("/".join(parts[depth:]), pattern) for pattern in patterns):
                return "earlier_output"
        name = parts[-1].casefold()
        is_metadata = name in METADATA_FILE_NAMES or name.startswith("._") or name.endswith(":zone.identifier")
        if is_metadata or os.path.splitext(name)[1] in COMPANION_SUFFIXES:
            return "companions"
        return "scans" if has_non_dicos_suffix(path) or not is_threat_report(path) else "companions"


def _iterate_matches(pattern: str) -> Iterator[str]:
    """Yield the files that `pattern` names or matches, and those in and below such directories."""
    matches = [pattern] if os.path.lexists(pattern) else sorted(glob.glob(pattern, recursive=True, include_hidden=True))
    visited: set[str] = set()
    for match in map(os.path.normpath, matches):
        yield from _walk_files(match, visited) if os.path.isdir(match) else [match]


def _is_match(path: str, pattern: str, root: str) -> bool:
    """Return whether `_iterate_matches(pattern)` yields the existing file `path`."""
    if pattern in (root, path):
        return Path(path).is_relative_to(pattern)
    return any(candidate.full_match(pattern) for candidate in (Path(path), *Path(path).parents))


def _walk_files(directory: str, visited: set[str]) -> Iterator[str]:
    """Yield the files in and below `directory`, in order, or `directory` itself if it cannot be listed.

    `visited` holds the real paths of the directories that were walked before, so that a cycle of links ends.
    """
    if (real_path := os.path.realpath(directory)) in visited:
        return
    visited.add(real_path)
    try:
        paths = [os.path.join(directory, name) for name in sorted(os.listdir(directory))]
    except OSError:
        yield directory
        return
    subdirectories = []
    for path in paths:
        if os.path.isdir(path):
            subdirectories.append(path)
        else:
            yield path
    for subdirectory in subdirectories:
        yield from _walk_files(subdirectory, visited)


def _is_image_file(path: str) -> bool:
    if os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES or read_dicos_header(path):
        return True
    try:
        with open(path, "rb") as file:
            return IMAGE_SIGNATURE_PATTERN.match(file.read(12)) is not None
    except OSError:
        return False


def _get_root_directory(pattern: str) -> str:
    """Return the deepest directory that contains every match of `pattern`."""
    if os.path.lexists(pattern):
        return pattern if os.path.isdir(pattern) else os.path.dirname(pattern)
    return os.path.join(*takewhile(lambda part: glob.escape(part) == part, Path(pattern).parts))
