"""The export formats.

Each has a module that implements `FormatModule`. It is imported on demand, since its library is optional.
"""

import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from xraydet.errors import UserError
from xraydet.extras import format_install_command

METADATA_KEY = "xraydet"

GraphInputs = dict[str, np.ndarray]
InputRanges = dict[str, tuple[tuple[int, ...], tuple[int, ...]]]
"""The minimum and the maximum shape of each input."""
Session = Callable[[GraphInputs], Sequence[np.ndarray]]
"""A thread-safe function from a network's inputs to its boxes [B, N, 4] and scores [B, N, K]."""


class FormatModule(Protocol):
    """The functions of a format's module. A `network` is the model object of that format's library."""

    def convert_graph(
        self, graph: Any, precision: str, sample_inputs: Sequence[GraphInputs], input_ranges: InputRanges
    ) -> Any:
        """Convert an ONNX model to a network.

        Args:
            graph: The result of `convert_to_onnx`.
            precision: One of the format's `precisions`.
            sample_inputs: Typical inputs, which set INT8's activation ranges.
            input_ranges: The shapes that the network must accept.
        """

    def read_network(self, path: Path) -> tuple[Any, str | None]:
        """Return a file's network and its JSON metadata, if it has any. A wrong checksum raises FileError."""

    def write_network(self, network: Any, metadata_json: str, path: Path) -> None:
        """Write each file atomically, and fill in the checksum placeholder in `metadata_json`."""

    def select_device(self, name: str) -> torch.device:
        """Return the device for the option `device=name`. Raises UserError if the runtime cannot use it."""

    def create_session(
        self, network: Any, device: torch.device, precision: str, thread_count: int, *, single_threaded: bool
    ) -> Session:
        """Load `network` into the runtime.

        Args:
            network: The result of `read_network`.
            device: The result of `select_device`.
            precision: That of the file, or `bf16` for OpenVINO.
            thread_count: The number of CPU threads to use in total.
            single_threaded: Whether `thread_count` concurrent calls use one thread each, or one call uses all.
        """


class ExportFormat(NamedTuple):
    """A format of exported files.

    Attributes:
        name: The value of the `format` option, and the name of the format's module.
        suffix: The suffix of its files.
        extra: The pip extra that installs its libraries.
        device: The device type, `cpu` or `cuda`, for which a file is optimized, and on which it is verified.
        precisions: The supported precisions, the default first.
    """

    name: str
    suffix: str
    extra: str
    device: str
    precisions: tuple[str, ...]

    def import_module(self) -> FormatModule:
        """Import the format's module. Raises UserError if its library is not installed."""
        try:
            return importlib.import_module(f"{__name__}.{self.name}")
        except ModuleNotFoundError as error:
            raise UserError(
                f"The {self.name} format needs {error.name}. Run: {format_install_command(self.extra)}"
            ) from None


FORMATS = {
    "onnx": ExportFormat("onnx", ".onnx", "onnx", "cpu", ("fp32", "fp16")),
    "openvino": ExportFormat("openvino", ".xml", "openvino", "cpu", ("fp32", "int8")),
    "tensorrt": ExportFormat("tensorrt", ".engine", "tensorrt", "cuda", ("fp16", "fp32")),
}


def get_export_format(path: Path) -> ExportFormat | None:
    """Return the format that the suffix of `path` denotes, in any letter case, or None."""
    suffix = path.suffix.lower()
    return next((export_format for export_format in FORMATS.values() if export_format.suffix == suffix), None)
