"""The device, and the numerical precision on it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import nn

from xraydet.config.base import AutoBool
from xraydet.config.schema import PreprocessConfig
from xraydet.distributed import get_world_size
from xraydet.errors import UserError, format_suggestions
from xraydet.modeling import DetectionModel
from xraydet.registry import META_ARCHITECTURES
from xraydet.torch_internals import supports_cpu_bf16

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Runtime(NamedTuple):
    """Where and how a model runs."""

    device: torch.device
    precision: str  # a key of DTYPES
    cuda_graphs: AutoBool = False  # `resolve_cuda_graphs` replaces "auto"

    @classmethod
    def from_options(cls, device: str = "auto", precision: str = "auto", cuda_graphs: AutoBool = False) -> Runtime:
        """Return the runtime for a config's options.

        Args:
            device: See `resolve_device`.
            precision: A key of DTYPES, or `auto`: bf16 on a GPU that has it, fp16 on other GPUs, and fp32 on a CPU.
            cuda_graphs: It is always False on a CPU.
        """
        resolved_device = resolve_device(device)
        is_cuda = resolved_device.type == "cuda"
        if precision == "auto" and is_cuda:
            with torch.cuda.device(resolved_device):
                precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        elif precision == "auto":
            precision = "fp32"
        if precision not in DTYPES:
            raise UserError(f"Unknown precision '{precision}'. {format_suggestions(precision, ['auto', *DTYPES])}")
        return cls(resolved_device, precision, cuda_graphs if is_cuda else False)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self) -> AbstractContextManager:
        """Return `torch.autocast` for this device and precision."""
        return torch.autocast(self.device.type, DTYPES[self.precision], enabled=self.precision != "fp32")

    def move_to_device[Model: nn.Module](self, model: Model) -> Model:
        """Move `model` in place, and convert it to the channels-last format."""
        return model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compile_function[Function: Callable](self, function: Function, enabled: bool) -> Function:
        """Apply torch.compile if `enabled`. Each input shape is compiled apart; past torch's limit it runs eagerly."""
        return torch.compile(function, dynamic=False) if enabled else function  # type: ignore[return-value]

    def supports_graph_capture(self, model: DetectionModel) -> bool:
        """Return whether `auto` tries CUDA graphs: on a GPU, unless a component declares `capture_safe=False`."""
        if not self.is_cuda or model.is_capture_safe:
            return self.is_cuda
        components = META_ARCHITECTURES.collect_metadata(model.spec.to_spec())
        return all(metadata.get("capture_safe", True) for metadata in components)

    def resolve_cuda_graphs(self, model: DetectionModel) -> Runtime:
        """Return this runtime with `cuda_graphs="auto"` replaced by whether `model` supports them."""
        return self._replace(cuda_graphs=self.supports_graph_capture(model)) if self.cuda_graphs == "auto" else self

    def resolve_training_precision(self, requested_precision: str) -> Runtime:
        """Return the runtime of the training steps. For `mixed`, a CPU with bf16 instructions uses them."""
        use_cpu_bf16 = requested_precision == "mixed" and not self.is_cuda and supports_cpu_bf16()
        return self._replace(precision="bf16") if use_cpu_bf16 else self

    def adapt_preprocess_config(self, preprocess: PreprocessConfig) -> PreprocessConfig:
        """Turn `skip_air` off on a GPU, where the many shapes of crops would need separate kernels and batches."""
        return preprocess.model_copy(update={"skip_air": False}) if self.is_cuda else preprocess

    def synchronize(self) -> None:
        """Wait until a GPU has finished its queued work."""
        if self.is_cuda:
            torch.cuda.synchronize(self.device)

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.is_cuda else f"CPU ({torch.get_num_threads()} threads)"
        description = f"{name} in {self.precision}"
        if get_world_size() > 1:
            description = f"{get_world_size()} x {description}"
        return f"{description}, with CUDA graphs" if self.cuda_graphs is True else description


def resolve_device(name: str) -> torch.device:
    """Return the device for `auto`, `cpu`, `cuda`, `cuda:N` or `N`. `auto` is an NVIDIA GPU if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index = (f"cuda:{name}" if name.isdecimal() else name).partition(":")
    if device_type not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise UserError(f"Unknown device '{name}'. Choose auto, cpu, cuda, or one GPU such as cuda:1.")
    if device_type == "cpu":
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count()
    if int(index or 0) >= gpu_count:
        raise UserError(f"device={name} is not available: PyTorch sees {gpu_count} GPUs. Try device=cpu.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())
