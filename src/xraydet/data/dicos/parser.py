"""The data elements of a DICOS file, as raw bytes.

pydicom's converted values are not used: converting the malformed UIDs of real files emits warnings, and the settings
that suppress them are process-wide. `dcmread` also inflates without a limit, and accepts a truncated file.

The functions raise `UserError` for a valid file that cannot be used. Any other exception means that it is corrupt.
"""

import io
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import IO, TYPE_CHECKING, BinaryIO, NamedTuple, cast

from xraydet.errors import UserError
from xraydet.extras import format_install_command
from xraydet.files import MIB, StrPath

if TYPE_CHECKING:
    from pydicom.dataelem import DataElement, RawDataElement

PREAMBLE_LENGTH = 128
SIGNATURE = b"DICM\x02\x00"
"""The prefix that follows the preamble, and the group number of the first element."""

CT_CLASS = "1.2.840.10008.5.1.4.1.1.501.1"
DX_CLASSES = ("1.2.840.10008.5.1.4.1.1.501.2.1", "1.2.840.10008.5.1.4.1.1.501.2.2")
THREAT_REPORT_CLASS = "1.2.840.10008.5.1.4.1.1.501.3"
IMPLICIT_SYNTAX = "1.2.840.10008.1.2"
EXPLICIT_SYNTAX = "1.2.840.10008.1.2.1"
DEFLATED_SYNTAX = "1.2.840.10008.1.2.1.99"
BIG_ENDIAN_SYNTAX = "1.2.840.10008.1.2.2"

PIXEL_DATA_TAGS = (0x7FE00008, 0x7FE00009, 0x7FE00010)  # float, double and integer
UNDEFINED_LENGTH = 0xFFFFFFFF
SEQUENCE_DELIMITER = b"\xfe\xff\xdd\xe0\0\0\0\0"
MAX_INFLATED_HEADER_BYTES = 16 * MIB


class DicosHeader(NamedTuple):
    """The top-level elements that precede the pixel data.

    Attributes:
        values: The raw value of each element, by its keyword in DICOM's data dictionary.
        is_complete: Whether the start of the pixel data was reached. If not, the file is truncated or is no image.
    """

    values: dict[str, bytes]
    is_complete: bool

    def get_bytes(self, keyword: str) -> bytes:
        """Return a text value without its padding. It is empty if the element is absent."""
        return self.values.get(keyword, b"").strip(b" \0")

    def get_code(self, keyword: str) -> str:
        """Return a value to which the file's character set does not apply, such as a UID or a code string."""
        return self.get_bytes(keyword).decode("ascii", "replace")

    def get_integer(self, keyword: str) -> int:
        """Return an unsigned binary value, or raise ValueError if it is absent."""
        if not self.values.get(keyword):
            raise ValueError(f"it has no {keyword}")
        return int.from_bytes(self.values[keyword], "big" if self.transfer_syntax == BIG_ENDIAN_SYNTAX else "little")

    @property
    def sop_class(self) -> str:
        """The UID of the file's type."""
        return self.get_code("MediaStorageSOPClassUID") or self.get_code("SOPClassUID")

    @property
    def transfer_syntax(self) -> str:
        """The UID of the file's encoding."""
        return self.get_code("TransferSyntaxUID")


def require_pydicom() -> None:
    """Raise UserError if the `dicos` extra is not installed."""
    if find_spec("pydicom") is None:
        raise UserError(f"DICOS files need pydicom. Run: {format_install_command('dicos')}")


def has_dicos_signature(file: IO[bytes]) -> bool:
    """Return whether the content of `file` is DICOS or DICOM, and rewind it."""
    file.seek(PREAMBLE_LENGTH)
    signature = file.read(len(SIGNATURE))
    file.seek(0)
    return signature == SIGNATURE


def read_dicos_header(path: StrPath) -> DicosHeader | None:
    """Return the header of a DICOS file, or None if `path` is no readable, regular file with that signature.

    A header that cannot be parsed is returned as empty and incomplete. `read_image` reports the cause.
    """
    if not os.path.isfile(path):  # opening a FIFO would block
        return None
    with suppress(OSError), open(path, "rb") as file:
        if has_dicos_signature(file):
            with suppress(Exception):  # pydicom raises exceptions of many types
                return parse_header(file)
            return DicosHeader({}, is_complete=False)
    return None


def is_threat_report(path: StrPath) -> bool:
    """Return whether `path` is a threat detection report (TDR) of any origin, and has no image."""
    header = read_dicos_header(path)
    return header is not None and header.sop_class == THREAT_REPORT_CLASS and not header.is_complete


def parse_header(file: IO[bytes]) -> DicosHeader:
    """Parse a file that has the DICOS signature, up to its pixel data."""
    return _seek_pixel_data(file, MAX_INFLATED_HEADER_BYTES)[0]


def parse_pixel_data(file: IO[bytes], max_pixel_bytes: int) -> bytes:
    """Return the value of the pixel data element, of which about `max_pixel_bytes` are inflated at most."""
    header, stream, is_truncated = _seek_pixel_data(file, MAX_INFLATED_HEADER_BYTES + max_pixel_bytes)
    element = cast("RawDataElement", next(_iterate_elements(stream, header.transfer_syntax)))
    value = element.value or b""
    stream.seek(element.value_tell + len(value))
    trailer = stream.read()
    if element.length == UNDEFINED_LENGTH:
        is_truncated |= not trailer.startswith(SEQUENCE_DELIMITER)
    else:
        is_truncated |= len(value) < element.length
    if is_truncated:
        raise ValueError("the pixel data is incomplete")
    if SIGNATURE in trailer:
        raise UserError("The file is a concatenation of DICOS files, and only one would be screened. Separate them.")
    return value


def _seek_pixel_data(file: IO[bytes], max_inflated_bytes: int) -> tuple[DicosHeader, IO[bytes], bool]:
    """Return the header, a stream that is positioned after it, and whether that stream is only partly inflated."""
    require_pydicom()
    file.seek(PREAMBLE_LENGTH + 4)
    file_meta = _collect_values(_iterate_elements(file, EXPLICIT_SYNTAX, lambda tag, *_: tag >> 16 != 2))
    transfer_syntax = DicosHeader(file_meta, is_complete=False).transfer_syntax
    is_truncated = False
    if transfer_syntax == DEFLATED_SYNTAX:
        decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
        file = io.BytesIO(decompressor.decompress(file.read(max_inflated_bytes), max_inflated_bytes))
        is_truncated = not decompressor.eof
    is_complete = False

    def is_end_of_header(tag: int, *_: object) -> bool:
        nonlocal is_complete
        is_complete = tag in PIXEL_DATA_TAGS
        return is_complete or tag == 0  # the unwritten part of a preallocated file

    values = _collect_values(_iterate_elements(file, transfer_syntax, is_end_of_header))
    return DicosHeader(values | file_meta, is_complete), file, is_truncated


def _iterate_elements(
    file: IO[bytes], transfer_syntax: str, stop_when: Callable[..., bool] | None = None
) -> Iterator["RawDataElement | DataElement"]:
    from pydicom.filereader import data_element_generator

    is_implicit = transfer_syntax == IMPLICIT_SYNTAX
    return data_element_generator(cast(BinaryIO, file), is_implicit, transfer_syntax != BIG_ENDIAN_SYNTAX, stop_when)


def _collect_values(elements: Iterator["RawDataElement | DataElement"]) -> dict[str, bytes]:
    from pydicom.datadict import keyword_for_tag

    return {
        keyword: element.value
        for element in elements
        if isinstance(element.value, bytes) and (keyword := keyword_for_tag(element.tag))
    }
