"""Tracing a detector into an ONNX graph with dynamic batch and image sizes. Every export format starts from it."""

import sys
import warnings
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from xraydet.acceleration.foreground import CropRegion
from xraydet.acceleration.inference_model import InferenceModel
from xraydet.acceleration.runtime import Runtime
from xraydet.errors import UserError
from xraydet.export.exported_model import InputSignature
from xraydet.export.scoped_overrides import suppress_log_warnings
from xraydet.modeling import DetectionModel, fuse_model

OPSET = 18  # from 17 on, LayerNorm is one operator, which runtimes keep out of fp16


class _TracingAdapter(nn.Module):
    """Gives a model the exported graph's interface. The parameter names of `forward` are the ONNX input names."""

    def __init__(self, model: DetectionModel, precision: str) -> None:
        super().__init__()
        self.model = InferenceModel(fuse_model(model))
        for module in self.model.modules():
            if isinstance(module, nn.SiLU | nn.ReLU):
                module.inplace = False  # the tracer would undo each mutation with a copy, which is slow to trace
            elif isinstance(module, nn.LayerNorm | nn.GroupNorm):
                # As CUDA's autocast does. The CPU's would leave an fp16 input with fp32 weights, which ONNX forbids.
                module.register_forward_pre_hook(lambda _module, inputs: inputs[0].float())
        self.stride = model.stride
        self.runtime = Runtime.from_options("cpu", precision)

    def forward(
        self,
        images: Tensor,
        corners: Tensor | None = None,
        canvas: Tensor | None = None,
        min_score: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        crop_region = None
        if corners is not None and canvas is not None:
            crop_region = CropRegion((self.stride * canvas.shape[0], self.stride * canvas.shape[1]), corners)
        pixels = images.float().permute(0, 3, 1, 2).contiguous()  # symbolic channels-last strides are slow to trace
        with self.runtime.autocast():
            return tuple(self.model(pixels, crop_region, min_score))


def convert_to_onnx(model: DetectionModel, precision: str, signature: InputSignature) -> Any:
    """Trace `model` into an `onnx.ModelProto` with the outputs `boxes` [B, N, 4] and `scores` [B, N, K].

    Args:
        model: The unfused model. It is not modified.
        precision: `fp32` or `fp16`. In fp16, the operations that autocast runs in fp32 stay in fp32.
        signature: The graph's inputs.

    Raises:
        UserError: The model cannot be traced, or tracing makes a dynamic axis static.
    """
    from onnxscript.optimizer import fold_constants, remove_unused_nodes  # an optional dependency

    stride = model.stride
    # The example's sizes all differ, so that tracing does not equate two axes.
    crops = ((13 * stride, 14 * stride), np.zeros((2, 2), np.int64))
    example_inputs = signature.build_inputs(np.zeros((2, 11 * stride, 12 * stride, 3), np.uint8), crops)
    batch_dim = Dim("batch")
    dynamic_axes = {
        "images": {0: batch_dim, 1: stride * Dim("rows"), 2: stride * Dim("columns")},
        "corners": {0: batch_dim},
        "canvas": {0: Dim("canvas_rows"), 1: Dim("canvas_columns")},
        "min_score": {},
    }
    with suppress_log_warnings("torch.onnx"), suppress_log_warnings("onnxscript"):
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                torch.no_grad(),
                # The nodes' stack traces take a sixth of the time, and are stripped below. Older torch lacks this flag.
                patch("torch.fx.config.do_not_emit_stack_traces", True, create=True),
            ):
                program = torch.onnx.export(
                    _TracingAdapter(model, precision).eval(),
                    kwargs={name: torch.from_numpy(array) for name, array in example_inputs.items()},
                    input_names=list(example_inputs),
                    output_names=["boxes", "scores"],
                    dynamic_shapes={name: dynamic_axes[name] for name in example_inputs},
                    opset_version=OPSET,
                    optimize=precision == "fp32",  # it would fold an fp32 BatchNorm into an fp16 convolution
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            raise UserError(f"PyTorch cannot export this model: {error.__cause__!s:.600}") from None
        assert program is not None
        if precision != "fp32":
            # Shape inference lets it replace the sequence operators of `split`, which TensorRT lacks.
            size_limits = {"input_size_limit": sys.maxsize, "output_size_limit": sys.maxsize}
            fold_constants(program.model, onnx_shape_inference=True, **size_limits)
            remove_unused_nodes(program.model)
    model_proto = program.model_proto
    for graph_input in model_proto.graph.input:
        dimensions = graph_input.type.tensor_type.shape.dim
        if any(dimensions[axis].dim_value for axis in dynamic_axes[graph_input.name]):
            raise UserError(
                f"A module of this model makes a dynamic axis of `{graph_input.name}` static when it is traced, as "
                "len(x) and int(x.shape[0]) do. Set TORCH_LOGS=dynamic to locate it."
            )
    _cast_images_first(model_proto.graph)
    _strip_stack_traces(model_proto.graph)
    return model_proto


def _cast_images_first(graph: Any) -> None:
    """Make a cast the only consumer of `images`, since TensorRT takes uint8 nowhere else, not even in `Shape`."""
    graph.node.sort(key=lambda node: (node.op_type, *node.input) != ("Cast", "images"))  # a stable sort
    for node in graph.node[1:]:
        node.input[:] = [graph.node[0].output[0] if name == "images" else name for name in node.input]


def _strip_stack_traces(graph: Any) -> None:
    """Delete the metadata of an `onnx.GraphProto` and its subgraphs, since its stack traces contain local paths."""
    for element in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output):
        del element.metadata_props[:]
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _strip_stack_traces(attribute.g)
