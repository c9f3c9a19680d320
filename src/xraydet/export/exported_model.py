"""An exported file, which holds a network and its metadata, and the backend that runs it."""

from __future__ import annotations

import base64
import json
import re
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveInt, field_serializer, field_validator
from torch import Tensor

from xraydet.checkpoint import FORMAT, FORMAT_VERSION, ModelMetadata
from xraydet.config.base import Fraction
from xraydet.config.schema import InferenceConfig, PreprocessConfig
from xraydet.errors import FileError, UserError
from xraydet.export.checksum import PATTERN, PLACEHOLDER
from xraydet.export.formats import ExportFormat, GraphInputs, Session
from xraydet.inference.backend import Crops, InferenceBackend


class ExportedModel(ModelMetadata):
    """The content of an exported file.

    Attributes:
        stride: Input heights and widths must be multiples of this.
        nms_iou: The IoU threshold of NMS, or None if the model needs no NMS.
        precision: `fp32`, `fp16` or `int8`.
        params_fused: The parameter count of the fused PyTorch model.
        gflops: For one image of `preprocess.size`.
        export_format: The file's format. It is not part of the stored metadata.
        network: The format library's model object. It is not part of the stored metadata.
    """

    stride: PositiveInt
    nms_iou: Fraction | None
    precision: str
    params_fused: int
    gflops: float
    export_format: ExportFormat = Field(exclude=True)
    network: Any = Field(exclude=True)

    @property
    def suffix(self) -> str:
        return self.export_format.suffix

    @field_serializer("seen")
    def _encode_seen_hashes(self, hashes: Tensor | None) -> str | None:
        return None if hashes is None else base64.b64encode(hashes.numpy().astype("<i8").tobytes()).decode()

    @field_validator("seen", mode="before")
    @classmethod
    def _decode_seen_hashes(cls, value: Any) -> Any:
        return torch.tensor(np.frombuffer(base64.b64decode(value), "<i8")) if isinstance(value, str) else value

    def save(self, path: Path) -> None:
        """Write the network, its metadata and their checksum atomically."""
        metadata = {"checksum": PLACEHOLDER, "format": FORMAT, "format_version": FORMAT_VERSION} | self.to_dict()
        self.export_format.import_module().write_network(self.network, json.dumps(metadata), path)

    @classmethod
    def load(cls, path: Path, export_format: ExportFormat) -> ExportedModel:
        """Read an exported file. Raises FileError if it is damaged or was not written by `save`."""
        network, metadata_json = export_format.import_module().read_network(path)
        try:
            metadata = dict(json.loads(metadata_json or ""))
        except (ValueError, TypeError, RecursionError):
            raise FileError(
                path, "It was not made by `xraydet export`, so it has no metadata with classes and thresholds."
            ) from None
        has_checksum = re.fullmatch(PATTERN, str(metadata.pop("checksum", None)))  # read_network has verified it
        if not has_checksum and metadata.get("format_version") in range(2, FORMAT_VERSION + 1):
            raise FileError(path, "It has no checksum, so it is damaged. Copy it again from its source.")
        return cls.from_file_content(metadata | {"export_format": export_format, "network": network}, path, "export")


class InputSignature(NamedTuple):
    """The inputs that an exported graph has besides `images`.

    Attributes:
        stride: The model's stride.
        has_crop_inputs: Whether it has `corners` and `canvas`, for foreground cropping.
        has_min_score: Whether it has `min_score`, for the sparse box branch, which is faster on a CPU.
    """

    stride: int
    has_crop_inputs: bool
    has_min_score: bool

    @classmethod
    def from_export_options(
        cls, stride: int, preprocess: PreprocessConfig, export_format: ExportFormat, precision: str
    ) -> InputSignature:
        return cls(stride, preprocess.skip_air, has_min_score=export_format.device == "cpu" and precision != "fp16")

    def build_inputs(self, images: np.ndarray, crops: Crops | None, min_score: float = 0) -> GraphInputs:
        """Return the graph's inputs by name, for the arguments of `InferenceBackend.__call__`."""
        inputs = {"images": images}
        if self.has_crop_inputs:
            canvas_size, corners = crops or (images.shape[1:3], np.zeros((len(images), 2), np.int64))
            inputs["corners"] = corners
            # Dynamic sizes in a graph must come from shapes, so only the shape of `canvas` is used.
            inputs["canvas"] = np.zeros([side // self.stride for side in canvas_size], np.float32)
        if self.has_min_score:
            inputs["min_score"] = np.full(1, min_score, np.float32)
        return inputs


class ExportedBackend(InferenceBackend):
    """Runs an exported model with its format's runtime. Sessions are created on first use.

    Raises:
        UserError: `config` requests an option that was fixed at export, or a device that the runtime cannot use.
    """

    def __init__(self, model: ExportedModel, config: InferenceConfig) -> None:
        _validate_inference_config(model, config)
        self.model = model
        self.stride = model.stride
        self.nms_iou = model.nms_iou
        self._format_module = model.export_format.import_module()
        self._device = self._format_module.select_device(config.device)
        self.device_type = self._device.type
        self.thread_count = torch.get_num_threads() if self.device_type == "cpu" else None
        self.precision = model.precision if config.precision == "auto" else config.precision
        self._signature = InputSignature.from_export_options(
            model.stride, model.preprocess, model.export_format, model.precision
        )
        self._sessions: dict[bool, Session] = {}  # by single_threaded
        self._lock = threading.Lock()
        self._thread_state = threading.local()

    def __call__(self, images: np.ndarray, crops: Crops | None, min_score: float) -> tuple[np.ndarray, np.ndarray]:
        boxes, scores = self._get_session()(self._signature.build_inputs(images, crops, min_score))
        return boxes, scores

    def measure_complexity(self, size: tuple[int, int]) -> dict[str, Any]:
        """Return the stored values. `gflops` is known only for the size at export."""
        complexity: dict[str, Any] = {"params_fused": self.model.params_fused}
        if size == self.model.preprocess.size:
            complexity["gflops"] = self.model.gflops
        return complexity

    def set_single_threaded(self) -> None:
        self._thread_state.single_threaded = True

    def _get_session(self) -> Session:
        single_threaded = getattr(self._thread_state, "single_threaded", False)
        with self._lock:
            if single_threaded not in self._sessions:
                self._sessions[single_threaded] = self._format_module.create_session(
                    self.model.network,
                    self._device,
                    self.precision,
                    self.thread_count or 1,
                    single_threaded=single_threaded,
                )
            return self._sessions[single_threaded]


def _validate_inference_config(model: ExportedModel, config: InferenceConfig) -> None:
    precisions = {"auto", model.precision}
    if model.export_format.name == "openvino":
        precisions.add("bf16")
    if config.precision not in precisions or config.compile or config.cuda_graphs is True:
        raise UserError(
            f"This file runs as exported, in {model.precision}. Omit the options precision, compile and cuda_graphs."
        )
    if config.skip_air and not model.preprocess.skip_air:
        raise UserError("This file has no inputs for foreground cropping. To use it, export it with skip_air=true.")
