"""A writer of DICOS DX files, with the malformed UIDs that the Stratovan toolkit generates."""

import itertools
from pathlib import Path

import imagecodecs
import numpy as np
from pydicom import DataElement, Dataset, config, uid
from pydicom.datadict import dictionary_VR
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.pixels import get_encoder

DX_CLASS = "1.2.840.10008.5.1.4.1.1.501.2.2"
TRANSFER_SYNTAXES = {
    "explicit": uid.ExplicitVRLittleEndian,
    "implicit": uid.ImplicitVRLittleEndian,
    "deflated": uid.DeflatedExplicitVRLittleEndian,
    "rle": uid.RLELossless,
    "jpeg": uid.JPEGLosslessSV1,
}
_file_indices = itertools.count()


def write_dx(path, pixels=None, syntax="explicit", **values):
    """Write `pixels`, by default distinct random ones, and return the path as a string.

    `values` add or replace elements by keyword, and None removes one. `syntax` is a UID or in TRANSFER_SYNTAXES.
    """
    file_index = next(_file_indices)
    if pixels is None:
        pixels = np.random.default_rng(file_index).integers(256, size=(64, 80), dtype=np.uint8)
    stored_bits = values.get("BitsStored", 8 * pixels.itemsize)
    elements = {
        "SOPClassUID": DX_CLASS,
        "SOPInstanceUID": f"0811692053.039719.{file_index}",  # leading zeros are invalid
        "PatientID": "unknown",
        "SamplesPerPixel": 1 if pixels.ndim == 2 else 3,
        "PhotometricInterpretation": "MONOCHROME2" if pixels.ndim == 2 else "RGB",
        "PlanarConfiguration": None if pixels.ndim == 2 else 0,
        "Rows": pixels.shape[0],
        "Columns": pixels.shape[1],
        "BitsAllocated": 8 * pixels.itemsize,
        "BitsStored": stored_bits,
        "HighBit": stored_bits - 1,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
        "PixelData": pixels.tobytes(),
    } | values
    with config.disable_value_validation():
        dataset = Dataset()
        for keyword, value in elements.items():
            if value is not None:
                dataset.add(DataElement(keyword, dictionary_VR(keyword).split(" or ")[0], value))
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        if syntax == "rle":
            frame = get_encoder(uid.RLELossless).encode(dataset, bits_stored=dataset.BitsAllocated)
            dataset.PixelData = encapsulate([frame])
        elif syntax == "jpeg" and "PixelData" not in values:
            dataset.PixelData = encapsulate([encode_lossless_jpeg(pixels, stored_bits)], fragments_per_frame=2)
        dataset.file_meta.TransferSyntaxUID = TRANSFER_SYNTAXES.get(syntax, syntax)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        dataset.save_as(path, enforce_file_format=True)
    return str(path)


def encode_lossless_jpeg(pixels, stored_bits):
    samples = pixels.view(f"u{pixels.itemsize}") & (2**stored_bits - 1)
    precision = max(stored_bits, 9) if pixels.itemsize == 2 else 8
    return bytes(imagecodecs.jpeg8_encode(samples, lossless=True, predictor=1, bitspersample=precision))


def build_palette_elements(palette, first_index=0):
    """Return the elements of a palette [entry count, 3] of uint8 or uint16."""
    elements = {"PhotometricInterpretation": "PALETTE COLOR"}
    for color, table in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        elements[f"{color}PaletteColorLookupTableDescriptor"] = [len(table) % 2**16, first_index, 8 * table.itemsize]
        elements[f"{color}PaletteColorLookupTableData"] = table.tobytes()
    return elements
