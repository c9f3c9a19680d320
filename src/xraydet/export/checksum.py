"""The checksum of an exported model, which is stored in the model's own metadata.

It is the SHA-256 of the model file followed by its weights file, if it has one, with the checksum's own 64 digits set
to zero. So it covers the graph, the weights, the thresholds and the preprocessing, and can be verified before parsing.
"""

import hashlib
import re
from pathlib import Path

from xraydet.errors import FileError

PREFIX = "xraydet-sha256:"
PLACEHOLDER = PREFIX + "0" * 64
PATTERN = PREFIX + "[0-9a-f]{64}"


def embed_checksum(content: bytes, weights: bytes = b"") -> bytes:
    """Return `content` with its first PLACEHOLDER replaced by the checksum."""
    digest = hashlib.sha256(content)
    digest.update(weights)
    return content.replace(PLACEHOLDER.encode(), (PREFIX + digest.hexdigest()).encode(), 1)


def verify_checksum(path: Path, content: bytes, weights: bytes = b"") -> None:
    """Raise FileError if `content`, read from `path`, has a wrong checksum. `ExportedModel` requires one."""
    match = re.search(PATTERN.encode(), content)
    if match and embed_checksum(content.replace(match[0], PLACEHOLDER.encode(), 1), weights) != content:
        alternative = f", or {path.with_suffix('.bin').name} is damaged or belongs to another model" if weights else ""
        raise FileError(path, f"Its checksum is wrong, so it is damaged{alternative}. Copy it again from its source.")
