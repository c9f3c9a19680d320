"""The file stems of a converted split, whose images all lie in one directory.

Other tools identify an image by its stem, in label files and in predictions, so subdirectories would not keep equal
stems apart.
"""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from hashlib import blake2b

from xraydet.data.directories import get_stem
from xraydet.data.views import parse_bag_and_view

UNPORTABLE_CHARACTERS = re.compile(r"[\x00-\x1f\ud800-\udfff]|^\.")
"""Control characters, undecodable bytes, and the dot of a hidden file, which directory listings skip."""


def assign_unique_stems(files: Iterable[str], view_names: Sequence[str]) -> list[str]:
    """Return a stem for each of the distinct paths `files`: its own, with a prefix if that is ambiguous.

    All images of a collision get a prefix, so that a prediction for one is never attributed to another in the source
    dataset. The views of a bag get the same prefix, and remain one bag.
    """
    files = list(files)
    stems = [UNPORTABLE_CHARACTERS.sub("_", get_stem(file)) for file in files]
    bag_ids = {index: match[0] for index, file in enumerate(files) if (match := parse_bag_and_view(file, view_names))}
    bag_name_counts = Counter(os.path.basename(bag_id).casefold() for bag_id in set(bag_ids.values()))
    for index, bag_id in bag_ids.items():
        if bag_name_counts[os.path.basename(bag_id).casefold()] > 1:
            stems[index] = _prefix_digest(stems[index], bag_id)

    while True:  # A stem with a prefix may equal that of another image.
        keys = [_normalize_stem(stem) for stem in stems]
        key_counts = Counter(keys)
        indices = [index for index, key in enumerate(keys) if key_counts[key] > 1 or _is_reserved(stems[index])]
        if not indices:
            return stems
        for index in indices:
            stems[index] = _prefix_digest(stems[index], files[index])


def _normalize_stem(stem: str) -> str:
    """Equate the stems that a case-insensitive file system equates, and those that give one numeric image id."""
    return str(int(stem)) if stem.isdecimal() else unicodedata.normalize("NFC", stem).casefold()


def _is_reserved(stem: str) -> bool:
    """LabelImg reads `classes.txt` as the class list, and Ultralytics calls `int` on any numeric stem, such as `½`."""
    return stem.casefold() == "classes" or (stem.isnumeric() and not stem.isdecimal())


def _prefix_digest(stem: str, path: str) -> str:
    return f"{blake2b(os.fsencode(path), digest_size=4).hexdigest()}_{stem}"
