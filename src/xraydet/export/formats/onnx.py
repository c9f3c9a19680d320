"""ONNX files, run by ONNX Runtime on a CPU or a GPU. This module implements `FormatModule`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError

from xraydet.acceleration.runtime import resolve_device
from xraydet.errors import FileError, UserError
from xraydet.export.checksum import embed_checksum, verify_checksum
from xraydet.export.formats import METADATA_KEY, GraphInputs, InputRanges, Session
from xraydet.export.scoped_overrides import override_environment_variable
from xraydet.extras import format_install_command
from xraydet.files import MIB, open_atomic, read_bytes

# ONNX Runtime reads this variable once, as it initializes on import, and obeys it for the life of the process.
with override_environment_variable("ORT_DISABLE_TELEMETRY", "1"):
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # for builds that ignore the variable, or were imported earlier

MAX_FILE_BYTES = 2048 * MIB  # protobuf's limit
LOG_SEVERITY_ERROR = 3
CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"


def convert_graph(
    graph: onnx.ModelProto, precision: str, sample_inputs: Sequence[GraphInputs], input_ranges: InputRanges
) -> onnx.ModelProto:
    return graph


def read_network(path: Path) -> tuple[onnx.ModelProto, str | None]:
    content = read_bytes(path, MAX_FILE_BYTES)
    verify_checksum(path, content)
    try:
        network = onnx.load_from_string(content)
    except DecodeError:
        raise FileError(path, "It is damaged, or not an ONNX file. Copy it again from its source.") from None
    return network, next((entry.value for entry in network.metadata_props if entry.key == METADATA_KEY), None)


def write_network(network: onnx.ModelProto, metadata_json: str, path: Path) -> None:
    onnx.helper.set_model_props(network, {METADATA_KEY: metadata_json})
    with open_atomic(path) as file:
        file.write(embed_checksum(network.SerializeToString()))


def select_device(name: str) -> torch.device:
    """`auto` is a GPU if there is one, and if the installed ONNX Runtime has its CUDA provider."""
    has_cuda_provider = CUDA_PROVIDER in onnxruntime.get_available_providers()
    device = resolve_device("cpu" if name == "auto" and not has_cuda_provider else name)
    if device.type == "cuda" and not has_cuda_provider:
        raise UserError(
            f"device={name} needs ONNX Runtime's CUDA provider. Use device=cpu, or uninstall onnxruntime and run: "
            f"{format_install_command('onnx-gpu')}"
        )
    return device


def create_session(
    network: onnx.ModelProto, device: torch.device, precision: str, thread_count: int, *, single_threaded: bool
) -> Session:
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1 if single_threaded else thread_count
    session_options.log_severity_level = LOG_SEVERITY_ERROR
    # By default, ONNX Runtime repeats a failed construction or run on the CPU.
    build_session = partial(
        onnxruntime.InferenceSession, network.SerializeToString(), session_options, enable_fallback=False
    )
    session = _build_cuda_session(build_session, device) if device.type == "cuda" else build_session([CPU_PROVIDER])
    return partial(session.run, None)


def _build_cuda_session(build_session: Callable[[list[Any]], Any], device: torch.device) -> Any:
    provider_options = {
        "device_id": device.index,
        "use_tf32": 0,  # its 10-bit mantissa would shift the scores of a file that was calibrated in fp32
        "cudnn_conv_algo_search": "HEURISTIC",  # by default, each new input shape benchmarks every convolution
    }
    try:
        session = build_session([(CUDA_PROVIDER, provider_options), CPU_PROVIDER])  # the CPU computes shapes
        if CUDA_PROVIDER not in session.get_providers():  # it only logs that a library is missing
            raise RuntimeError("its CUDA provider did not load, as its log above explains")
    except RuntimeError as error:
        raise UserError(
            f"ONNX Runtime cannot use device={device}: {error!s:.400}. "
            "Install the onnxruntime-gpu that matches torch's CUDA version, or use device=cpu."
        ) from None
    return session
