"""The pixels of a DICOS DX file. Exceptions are as in `parser`."""

import io
import math
import struct
from typing import IO, Any

import imagecodecs
import numpy as np

from xraydet.data.dicos.parser import (
    CT_CLASS,
    DEFLATED_SYNTAX,
    DX_CLASSES,
    EXPLICIT_SYNTAX,
    IMPLICIT_SYNTAX,
    THREAT_REPORT_CLASS,
    DicosHeader,
    parse_header,
    parse_pixel_data,
)
from xraydet.data.end_markers import JPEG_END_MARKER
from xraydet.errors import UserError

NATIVE_SYNTAXES = (IMPLICIT_SYNTAX, EXPLICIT_SYNTAX, DEFLATED_SYNTAX)
RLE_SYNTAX = "1.2.840.10008.1.2.5"
LOSSLESS_JPEG_SYNTAXES = ("1.2.840.10008.1.2.4.57", "1.2.840.10008.1.2.4.70")
SAMPLES_PER_PIXEL = {"MONOCHROME1": 1, "MONOCHROME2": 1, "PALETTE COLOR": 1, "RGB": 3, "YBR_FULL": 3}
MULTIPLE_FRAMES_MESSAGE = (
    "The file has several frames, as a volume does, and only one would be screened. Save each view as a DX file."
)
JPEG_PROBE_LENGTH = 4


def read_dx_size(file: IO[bytes]) -> tuple[int, int]:
    """Check that the header of a DICOS file declares one supported 2D image, and return its (height, width)."""
    header = parse_header(file)
    if header.sop_class == THREAT_REPORT_CLASS:
        raise UserError("The file is a DICOS threat detection report (TDR), not a scan.")
    if header.sop_class == CT_CLASS:
        raise UserError("The file is a DICOS CT volume. Only 2D projection images (DX) can be screened.")
    if header.transfer_syntax and header.sop_class not in DX_CLASSES:  # the class precedes it, so it is not truncated
        raise UserError(f"The file is not a DICOS 2D X-ray image (DX). Its SOP class is {_name_uid(header.sop_class)}.")
    if not header.is_complete:
        raise ValueError("it has no pixel data")
    if int(header.get_code("NumberOfFrames") or 1) > 1:
        raise UserError(MULTIPLE_FRAMES_MESSAGE)
    if header.transfer_syntax not in (*NATIVE_SYNTAXES, RLE_SYNTAX, *LOSSLESS_JPEG_SYNTAXES):
        raise UserError(
            f"The transfer syntax {_name_uid(header.transfer_syntax)} is not supported. "
            "Save the file as little endian, deflated, RLE or lossless JPEG."
        )
    photometric = header.get_code("PhotometricInterpretation")
    height, width, sample_count = _get_shape(header)
    if SAMPLES_PER_PIXEL.get(photometric) != sample_count:
        raise UserError(
            f"PhotometricInterpretation {photometric!r:.40} with SamplesPerPixel {sample_count} is not supported. "
            f"Save the file as one of {', '.join(SAMPLES_PER_PIXEL)}."
        )
    allocated_bits, stored_bits, high_bit = map(header.get_integer, ("BitsAllocated", "BitsStored", "HighBit"))
    if allocated_bits not in (8, 16) or stored_bits > allocated_bits or high_bit != stored_bits - 1:
        raise UserError(
            f"BitsAllocated {allocated_bits} with BitsStored {stored_bits} and HighBit {high_bit} is not supported. "
            "Save the file with integer samples in the low bits of 8 or 16."
        )
    return height, width


def decode_dx(content: bytes) -> np.ndarray:
    """Decode a file that passed `read_dx_size`, as gray [H, W] or RGB [H, W, 3] in which 0 is black.

    Samples of more than 8 bits keep their values, as uint16. The rescale, window and VOI LUT are not applied.
    """
    header = parse_header(io.BytesIO(content))
    samples = _decode_samples(content, header)
    photometric = header.get_code("PhotometricInterpretation")
    if photometric == "PALETTE COLOR":
        return _apply_palette(samples, header)
    stored_bits = header.get_integer("BitsStored")
    max_value = 2**stored_bits - 1
    if samples.dtype.kind == "i":
        samples = samples.astype(np.int32) + 2 ** (stored_bits - 1)
    # MONOCHROME1 and INVERSE state the same inversion, so together they do not cancel.
    if samples.ndim == 2 and (photometric == "MONOCHROME1" or header.get_code("PresentationLUTShape") == "INVERSE"):
        samples = max_value - samples
    if stored_bits < 8:
        samples = (samples * (255 / max_value)).round()
    return samples.astype(np.uint16 if stored_bits > 8 else np.uint8, copy=False)


def _name_uid(uid: str) -> str:
    from pydicom.config import IGNORE
    from pydicom.uid import UID

    return f"{UID(uid, IGNORE).name!r:.100}"


def _get_shape(header: DicosHeader) -> tuple[int, int, int]:
    return header.get_integer("Rows"), header.get_integer("Columns"), header.get_integer("SamplesPerPixel")


def _decode_samples(content: bytes, header: DicosHeader) -> np.ndarray:
    """Return the stored values [H, W] or [H, W, 3], without unused bits and with YCbCr converted to RGB."""
    from pydicom.pixels import get_decoder

    shape = _get_shape(header)
    allocated_bits = header.get_integer("BitsAllocated")
    dtype = np.dtype(f"<u{allocated_bits // 8}")
    byte_count = math.prod(shape) * dtype.itemsize
    pixel_data = parse_pixel_data(io.BytesIO(content), byte_count)
    if header.transfer_syntax == RLE_SYNTAX:
        pixel_data = bytes(imagecodecs.dicomrle_decode(_extract_frame(pixel_data), dtype, out=byte_count))
        planar_configuration = 1
    elif header.transfer_syntax in LOSSLESS_JPEG_SYNTAXES:
        pixel_data = _decode_lossless_jpeg(_extract_frame(pixel_data), shape, dtype).tobytes()
        planar_configuration = 0
    else:
        planar_configuration = header.get_integer("PlanarConfiguration") if shape[2] > 1 else 0
    if len(pixel_data) not in (byte_count, byte_count + byte_count % 2):
        raise ValueError(f"the pixel data has {len(pixel_data):,} bytes, and the header declares {byte_count:,}")
    options: dict[str, Any] = {
        "rows": shape[0],
        "columns": shape[1],
        "samples_per_pixel": shape[2],
        "number_of_frames": 1,
        "planar_configuration": planar_configuration,
        "bits_allocated": allocated_bits,
        "bits_stored": header.get_integer("BitsStored"),
        "pixel_representation": header.get_integer("PixelRepresentation"),
        "photometric_interpretation": header.get_code("PhotometricInterpretation"),
        "pixel_keyword": "PixelData",
    }
    return get_decoder(EXPLICIT_SYNTAX).as_array(pixel_data, **options)[0]


def _extract_frame(pixel_data: bytes) -> bytes:
    """Join the fragments of encapsulated pixel data. The first item is the offset table, with 4 bytes per frame."""
    from pydicom.encaps import generate_fragments

    offset_table, *fragments = generate_fragments(pixel_data)
    if len(offset_table) > 4:
        raise UserError(MULTIPLE_FRAMES_MESSAGE)
    return b"".join(fragments)


def _decode_lossless_jpeg(stream: bytes, shape: tuple[int, int, int], dtype: np.dtype) -> np.ndarray:
    """Decode a stream of the declared `shape`, and check that its data ends at the last pixel.

    libjpeg fills in missing data and ignores excess data, and imagecodecs does not report either. So the stream is
    decoded again with its last bytes altered, which must change the last samples and no others.
    """
    color_space = "RGB" if shape[2] == 3 else None  # equal input and output, so that nothing is converted

    def decode_data(data: bytes) -> np.ndarray:
        output = np.zeros(shape, dtype)  # rejects a stream of another size before it is decoded
        imagecodecs.jpeg8_decode(data + JPEG_END_MARKER, colorspace=color_space, outcolorspace=color_space, out=output)
        return output

    data = stream.rpartition(JPEG_END_MARKER)[0].rstrip(b"\xff")
    samples = decode_data(data)
    prefix = data[:-JPEG_PROBE_LENGTH].rstrip(b"\xff")
    altered_suffix = bytes((byte ^ 0x80) & 0xFE for byte in data[len(prefix) :])  # 0xFF would start a marker
    is_changed = (decode_data(prefix + altered_suffix) != samples).ravel()
    max_changed_count = 8 * len(altered_suffix) + 1  # a sample takes at least one bit
    if not is_changed.any() or is_changed[:-max_changed_count].any():
        raise ValueError("the JPEG data does not end at the last pixel")
    return samples


def _apply_palette(indices: np.ndarray, header: DicosHeader) -> np.ndarray:
    """Return uint8 RGB [H, W, 3]. pydicom's `apply_color_lut` wraps the indices of an 8-bit table at 256."""
    channels = []
    for color in ("Red", "Green", "Blue"):
        descriptor = header.values.get(f"{color}PaletteColorLookupTableDescriptor")
        data = header.values.get(f"{color}PaletteColorLookupTableData")
        if not descriptor or not data:
            raise UserError(f"The file has no {color}PaletteColorLookupTableData. Save it with an unsegmented palette.")
        entry_count, first_index, _ = struct.unpack("<HhH" if indices.dtype.kind == "i" else "<HHH", descriptor)
        entry_count = entry_count or 2**16
        table = np.frombuffer(data, "<u2" if len(data) >= 2 * entry_count else "u1", entry_count)
        table = table >> 8 if table.max() > 255 else table  # 8-bit entries are stored in either byte, or in both
        channels.append(table.astype(np.uint8).take(indices.astype(np.int32) - first_index, mode="clip"))
    return np.dstack(channels)
