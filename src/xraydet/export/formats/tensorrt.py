"""TensorRT engines. A file is one line of JSON metadata and then the engine. This module implements `FormatModule`."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorrt
import torch

from xraydet.acceleration.runtime import resolve_device
from xraydet.errors import UserError
from xraydet.export.checksum import embed_checksum, verify_checksum
from xraydet.export.formats import GraphInputs, InputRanges, Session
from xraydet.files import MIB, open_atomic, read_bytes

MAX_FILE_BYTES = 4096 * MIB
OUTPUT_NAMES = ("boxes", "scores")

_logger = tensorrt.Logger(tensorrt.Logger.WARNING)


def convert_graph(graph: Any, precision: str, sample_inputs: Sequence[GraphInputs], input_ranges: InputRanges) -> bytes:
    """Build a serialized engine. Networks are strongly typed, so each layer has the precision that `graph` gives it."""
    if any(node.op_type == "NonMaxSuppression" for node in graph.graph.node):
        raise UserError(
            "format=tensorrt does not take a model with NMS inside its network, such as Faster R-CNN: TensorRT limits "
            "the number of boxes in NMS. Use format=onnx, and load the file with device=cuda."
        )
    builder = tensorrt.Builder(_logger)
    network = builder.create_network()
    parser = tensorrt.OnnxParser(network, _logger)
    if not parser.parse(graph.SerializeToString()):
        raise UserError(f"TensorRT cannot parse this model: {parser.get_error(0)}. Try format=onnx, with device=cuda.")
    profile = builder.create_optimization_profile()
    for name, (min_shape, max_shape) in input_ranges.items():
        profile.set_shape(name, min_shape, sample_inputs[0][name].shape, max_shape)
    builder_config = builder.create_builder_config()
    builder_config.clear_flag(tensorrt.BuilderFlag.TF32)  # by default, fp32 layers round to a 10-bit mantissa
    builder_config.add_optimization_profile(profile)
    engine = builder.build_serialized_network(network, builder_config)
    if engine is None:
        raise UserError("TensorRT could not build an engine. Its log above gives the cause.")
    return bytes(engine)


def read_network(path: Path) -> tuple[bytes, str | None]:
    content = read_bytes(path, MAX_FILE_BYTES)
    verify_checksum(path, content)
    metadata_json, _, engine = content.partition(b"\n")
    return engine, metadata_json.decode(errors="replace")


def write_network(network: bytes, metadata_json: str, path: Path) -> None:
    with open_atomic(path) as file:
        file.write(embed_checksum(metadata_json.encode() + b"\n" + network))


def select_device(name: str) -> torch.device:
    if name == "cpu":
        raise UserError("The tensorrt format runs with device=cuda, not cpu.")
    return resolve_device("cuda" if name == "auto" else name)


def create_session(
    network: bytes, device: torch.device, precision: str, thread_count: int, *, single_threaded: bool
) -> Session:
    return _EngineSession(network, device)


class _EngineSession:
    """Runs a serialized engine on its own stream. Calls take turns, since an execution context is not thread-safe."""

    def __init__(self, serialized_engine: bytes, device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._stream = torch.cuda.Stream(device)
        with torch.cuda.device(device):
            self._runtime = tensorrt.Runtime(_logger)  # it must outlive the engine, and the engine its context
            self._engine = self._runtime.deserialize_cuda_engine(serialized_engine)
            if self._engine is None:
                raise UserError(
                    "The engine is damaged, or was built for another GPU or TensorRT version. "
                    "Export it again on this machine."
                )
            self._context = self._engine.create_execution_context()
        if self._context is None:
            raise UserError(f"TensorRT cannot allocate the engine's memory on device={device}. Its log above has more.")

    def __call__(self, inputs: GraphInputs) -> Sequence[np.ndarray]:
        context = self._context
        with self._lock, torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if not all(context.set_input_shape(name, array.shape) for name, array in inputs.items()):
                raise UserError(
                    f"Images of shape {inputs['images'].shape} exceed the engine's optimization profile. "
                    "Export it again with this image_size."
                )
            # TensorRT takes only addresses, so it assumes contiguous tensors.
            tensors = {name: torch.from_numpy(array).contiguous().to(self._device) for name, array in inputs.items()}
            for name in OUTPUT_NAMES:
                shape = tuple(context.get_tensor_shape(name))
                tensors[name] = torch.empty(shape, dtype=torch.float32, device=self._device)
            for name, tensor in tensors.items():
                context.set_tensor_address(name, tensor.data_ptr())
            if not context.execute_async_v3(self._stream.cuda_stream):
                raise UserError("TensorRT could not run the engine. Its log above gives the cause.")
            return [tensors[name].cpu().numpy() for name in OUTPUT_NAMES]
