"""OpenVINO's pair of files, `.xml` and `.bin`, run on the CPU. This module implements `FormatModule`."""

import io
import math
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from xraydet.errors import FileError, UserError
from xraydet.export.checksum import embed_checksum, verify_checksum
from xraydet.export.formats import METADATA_KEY, GraphInputs, InputRanges, Session
from xraydet.export.scoped_overrides import block_import, suppress_log_warnings
from xraydet.files import MIB, open_atomic, read_bytes

TELEMETRY_PACKAGE = "openvino_telemetry"
"""OpenVINO reports its import through it, and NNCF its use. If it fails to import with them, they keep a stub."""

with block_import(TELEMETRY_PACKAGE):
    import openvino
    from openvino import opset13
    from openvino.op import Constant

MAX_FILE_BYTES = 4096 * MIB
CONVOLUTION_TYPES = ("Convolution", "GroupConvolution")
UNQUANTIZED_TYPES = ["MatMul", "GroupConvolution"]  # OpenVINO cannot run Pola's depthwise convolution in INT8
IDLE_COMPILE_USE_COUNT = 2
"""After this many uses, an input shape is compiled once the session has been idle for IDLE_SECONDS."""
FORCE_COMPILE_USE_COUNT = 100
"""After this many uses, an input shape is compiled even though that slows concurrent inference."""
IDLE_SECONDS = 0.2
MAX_STATIC_MODELS = 12
MAX_STATIC_MODEL_BYTES = 256 * MIB
"""The limit on the total size of the static models' weights, of which each has a copy."""

InputShapes = tuple[tuple[int, ...], ...]

_core = openvino.Core()  # one for the process, so that its plugins are never unloaded under a running thread


def convert_graph(
    graph: Any, precision: str, sample_inputs: Sequence[GraphInputs], input_ranges: InputRanges
) -> openvino.Model:
    # Unlike read_model, this makes one operation of each SiLU. NNCF would quantize its parts, which prevents fusion.
    network = openvino.convert_model(io.BytesIO(graph.SerializeToString()))
    _cast_images_as_rows(network)
    return _quantize_network(network, sample_inputs) if precision == "int8" else network


def _cast_images_as_rows(network: openvino.Model) -> None:
    """Cast `images` as [B, H, W * 3]. Otherwise OpenVINO transposes to channels-first, casts, and transposes back."""
    for cast in network.get_ops():
        if cast.get_type_name() == "Convert" and "images" in cast.input_value(0).get_names():
            images = cast.input_value(0)
            rows = opset13.convert(opset13.reshape(images, [0, 0, -1], special_zero=True), "f32")
            pixels = opset13.reshape(rows, opset13.shape_of(images), special_zero=False).output(0)
            for consumer in cast.output(0).get_target_inputs():
                consumer.replace_source_output(images if consumer.get_node().get_type_name() == "ShapeOf" else pixels)
    network.validate_nodes_and_infer_types()


def _quantize_network(network: openvino.Model, sample_inputs: Sequence[GraphInputs]) -> openvino.Model:
    with block_import(TELEMETRY_PACKAGE):  # also while quantizing, since NNCF imports some of its modules lazily
        import nncf
        from nncf.quantization.range_estimator import RangeEstimatorParametersSet

        input_names = _get_input_names(network)
        with suppress_log_warnings("nncf"):  # nncf.set_log_level would also mute handlers that other loggers share
            return nncf.quantize(
                network.clone(),  # drops the unreachable nodes that conversion leaves in branches, on which NNCF fails
                nncf.Dataset([{name: inputs[name] for name in input_names} for inputs in sample_inputs]),
                subset_size=len(sample_inputs),
                preset=nncf.QuantizationPreset.MIXED,
                ignored_scope=nncf.Scope(
                    names=_find_decoding_operations(network), types=UNQUANTIZED_TYPES, validate=False
                ),
                advanced_parameters=nncf.AdvancedQuantizationParameters(
                    # By default a range ends at the mean of the samples' maxima, which clips threats' activations.
                    activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX,
                    disable_bias_correction=True,  # it adds a third to the error of the scores
                ),
            )


def _get_input_names(network: openvino.Model) -> list[str]:
    """Return the inputs that remain after conversion, which may drop an unused one such as a DETR's `min_score`."""
    return [port.any_name for port in network.inputs]


def _find_decoding_operations(network: openvino.Model) -> list[str]:
    """Return the names of the operations that feed no convolution. They compute boxes and scores, which need fp32."""
    convolution_ancestors: set[str] = set()
    names = []
    for operation in reversed(network.get_ordered_ops()):
        if operation.get_type_name() in CONVOLUTION_TYPES or operation.name in convolution_ancestors:
            convolution_ancestors.update(source.get_node().name for source in operation.input_values())
        if operation.name not in convolution_ancestors:
            names += _list_operation_names(operation)
    return names


def _list_operation_names(operation: Any) -> list[str]:
    """Return the name of `operation`, and for an `If` also those of all operations in its branches."""
    names = [operation.friendly_name]
    if operation.get_type_name() == "If":
        for body in (operation.get_then_body(), operation.get_else_body()):
            for inner_operation in body.get_ops():
                names += _list_operation_names(inner_operation)
    return names


def read_network(path: Path) -> tuple[openvino.Model, str | None]:
    weights_path = path.with_suffix(".bin")
    for file in (path, weights_path):
        if not file.is_file():
            raise FileError(file, "It is missing. An OpenVINO model is an .xml file with a .bin file beside it.")
    xml, weights = _read_file_pair(path)
    verify_checksum(path, xml, weights)
    try:
        network = _core.read_model(xml, weights)
    except RuntimeError:
        raise FileError(path, f"It or {weights_path.name} is damaged. Copy both again from their source.") from None
    return network, network.get_rt_info(METADATA_KEY).astype(str) if network.has_rt_info(METADATA_KEY) else None


def write_network(network: openvino.Model, metadata_json: str, path: Path) -> None:
    """Write the .xml file last, so that it never exists without its weights."""
    network.set_rt_info(metadata_json, METADATA_KEY)
    with tempfile.TemporaryDirectory(prefix=".draft", dir=path.parent) as draft_directory:
        draft_path = Path(draft_directory, "model.xml")
        try:
            openvino.save_model(network, draft_path, compress_to_fp16=False)
        except RuntimeError as error:
            raise FileError(path, f"It cannot be written: {str(error).strip().splitlines()[-1]}") from None
        xml, weights = _read_file_pair(draft_path)
    for destination, content in ((path.with_suffix(".bin"), weights), (path, embed_checksum(xml, weights))):
        with open_atomic(destination) as file:
            file.write(content)


def _read_file_pair(xml_path: Path) -> tuple[bytes, bytes]:
    """Return the XML and the weights. Line endings become LF, so that the checksum survives a copy in text mode."""
    xml = read_bytes(xml_path, MAX_FILE_BYTES).replace(b"\r\n", b"\n")
    return xml, read_bytes(xml_path.with_suffix(".bin"), MAX_FILE_BYTES)


def select_device(name: str) -> torch.device:
    if name not in ("auto", "cpu"):
        raise UserError(f"The openvino format runs with device=cpu, not {name}.")
    return torch.device("cpu")


def create_session(
    network: openvino.Model, device: torch.device, precision: str, thread_count: int, *, single_threaded: bool
) -> Session:
    properties = {
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",  # its default is bf16 on some CPUs
        "INFERENCE_NUM_THREADS": thread_count,
        "NUM_STREAMS": thread_count if single_threaded else 1,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    min_use_count = FORCE_COMPILE_USE_COUNT if single_threaded else IDLE_COMPILE_USE_COUNT
    return _CompiledModelCache(network, properties, min_use_count)


class _CompiledModelCache:
    """A session with one model for dynamic shapes, and a static model for each frequent shape, which is a third faster.

    Args:
        network: The model to compile.
        properties: OpenVINO's compilation properties.
        min_use_count: The number of uses after which an input shape is queued for a background thread to compile.
    """

    def __init__(self, network: openvino.Model, properties: dict[str, Any], min_use_count: int) -> None:
        self._network = network
        self._properties = properties
        self._min_use_count = min_use_count
        self._input_names = _get_input_names(network)
        self._dynamic_model = _core.compile_model(network, "CPU", properties)
        self._static_models: dict[InputShapes, openvino.CompiledModel] = {}
        self._pending_inputs: dict[InputShapes, GraphInputs] = {}  # an example of each shape that awaits compilation
        constants = (operation for operation in network.get_ops() if isinstance(operation, Constant))
        weight_bytes = sum(constant.get_byte_size() for constant in constants)
        self._capacity = min(MAX_STATIC_MODELS, MAX_STATIC_MODEL_BYTES // weight_bytes)
        self._use_counts: Counter[InputShapes] = Counter()
        self._idle_since = math.inf
        self._lock = threading.Lock()
        self._thread_state = threading.local()

    def __call__(self, inputs: GraphInputs) -> Sequence[np.ndarray]:
        inputs = {name: inputs[name] for name in self._input_names}
        self._idle_since = math.inf
        try:
            request = self._get_infer_request(self._select_model(inputs))
            return request.infer(inputs, share_inputs=True).to_tuple()
        finally:
            self._idle_since = time.monotonic()

    def _get_infer_request(self, model: openvino.CompiledModel) -> openvino.InferRequest:
        """Return the calling thread's request for `model`, since a request is not thread-safe."""
        requests = vars(self._thread_state).setdefault("requests", {})
        if id(model) not in requests:
            requests[id(model)] = model.create_infer_request()
        return requests[id(model)]

    def _select_model(self, inputs: GraphInputs) -> openvino.CompiledModel:
        """Return the fastest model that is ready for `inputs`, and queue their shapes if they have become frequent."""
        shapes = tuple(array.shape for array in inputs.values())
        with self._lock:
            self._use_counts[shapes] += 1
            has_capacity = len(self._static_models) + len(self._pending_inputs) < self._capacity
            if self._use_counts[shapes] == self._min_use_count and has_capacity:
                if not self._pending_inputs:
                    threading.Thread(target=self._compile_pending_shapes, name="xraydet-compiler", daemon=False).start()
                self._pending_inputs[shapes] = inputs
        return self._static_models.get(shapes, self._dynamic_model)

    def _compile_pending_shapes(self) -> None:
        """Compile the queued shapes, the most used first, until none is left or the main thread has exited."""
        while threading.main_thread().is_alive():
            with self._lock:
                shapes = max(self._pending_inputs, key=self._use_counts.__getitem__)
            is_busy = time.monotonic() - self._idle_since < IDLE_SECONDS
            if is_busy and self._use_counts[shapes] < FORCE_COMPILE_USE_COUNT:
                time.sleep(IDLE_SECONDS)
                continue
            model = self._compile_static_model(self._pending_inputs[shapes])
            with self._lock:
                self._static_models[shapes] = model
                del self._pending_inputs[shapes]
                if not self._pending_inputs:
                    return

    def _compile_static_model(self, example_inputs: GraphInputs) -> openvino.CompiledModel:
        network = self._network.clone()
        network.reshape({name: list(array.shape) for name, array in example_inputs.items()})
        model = _core.compile_model(network, "CPU", self._properties)
        model.create_infer_request().infer(example_inputs)  # warm-up
        return model
