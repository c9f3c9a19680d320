"""What the ONNX parser of TensorRT 11.5 accepts, by `docs/operators.md` and the importers of onnx/onnx-tensorrt.

Only operators that a detector may need are listed. Look up any other there before adding it.
"""

import onnx
from onnx import TensorProto

OPSETS = range(9, 26)
MAX_TOP_K = 3839
MAX_RANK = 8
FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16}  # it narrows DOUBLE with a warning, so no graph should have it
NUMBERS = FLOATS | {TensorProto.INT32, TensorProto.INT64}
TENSORS = NUMBERS | {TensorProto.BOOL}
OPERATOR_GROUPS = [
    (FLOATS, "AveragePool BatchNormalization Conv ConvTranspose Gemm GlobalAveragePool GridSample MatMul MaxPool"),
    (FLOATS, "Einsum InstanceNormalization LayerNormalization LeakyRelu Resize Softmax HardSigmoid HardSwish"),
    (FLOATS, "Atan Ceil Cos Erf Exp Floor Log Reciprocal Round Sigmoid Sin Softplus Sqrt Tanh"),
    (NUMBERS, "Abs Add Clip Div Max Min Mod Mul Neg Pad Pow Relu Sign Sub ScatterElements ScatterND TopK"),
    (NUMBERS, "Greater GreaterOrEqual Less LessOrEqual ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum"),
    (NUMBERS - {TensorProto.FLOAT16}, "Range"),
    ({TensorProto.BOOL}, "And If Not Or Where Xor"),
    (TENSORS, "Concat Constant ConstantOfShape Equal Expand Flatten Gather GatherElements GatherND Identity"),
    (TENSORS, "CastLike Reshape Shape Slice Split Squeeze Tile Transpose Unsqueeze"),
    (TENSORS | {TensorProto.UINT8}, "Cast"),
]
INPUT_TYPES = {operator: types for types, operators in OPERATOR_GROUPS for operator in operators.split()}
"""The element types that each operator accepts as its first input."""
CONSTANT_AXES_OPERATORS = {"Squeeze", "Unsqueeze", *(name for name in INPUT_TYPES if name.startswith("Reduce"))}
ATTRIBUTE_VALUES = {
    ("AveragePool", "dilations"): [[1, 1]],
    ("MaxPool", "dilations"): [[1, 1]],
    ("GridSample", "padding_mode"): [b"zeros", b"border", b"reflection"],
    ("Resize", "mode"): [b"nearest", b"linear"],
    ("Resize", "antialias"): [0],
    ("Resize", "keep_aspect_ratio_policy"): [b"stretch"],
    ("Resize", "coordinate_transformation_mode"): [
        b"half_pixel",
        b"pytorch_half_pixel",
        b"asymmetric",
        b"align_corners",
    ],
    ("ScatterND", "reduction"): [b"none"],
    ("TopK", "sorted"): [1],
}
SINGLE_OUTPUT_OPERATORS = {"BatchNormalization", "LayerNormalization", "MaxPool"}
SHAPE_INPUTS = {
    "ConstantOfShape": [0],
    "Expand": [1],
    "Pad": [1],
    "Range": [0, 1, 2],
    "Reshape": [1],
    "Resize": [2, 3],
    "Slice": [1, 2, 3, 4],
    "Split": [1],
    "Tile": [1],
    "TopK": [1],
}
"""The inputs that set a shape. If one depended on a graph input's values, that would have to be in host memory."""


def find_parser_violations(model):
    """Return a description of each thing in `model`, an `onnx.ModelProto`, that TensorRT would not build."""
    violations = [f"opset {entry}" for entry in model.opset_import if entry.domain or entry.version not in OPSETS]
    onnx.checker.check_model(model)  # such as that names are unique, and that nodes are in topological order
    # Strong typing means that TensorRT converts no type by itself, so ONNX's type constraints must hold.
    graph = onnx.shape_inference.infer_shapes(model, check_type=True).graph
    violations += [
        f"the output {output.name} is not FLOAT"
        for output in graph.output
        if output.type.tensor_type.elem_type != TensorProto.FLOAT
    ]
    return violations + list(_check_graph(graph, {}, {}, {value.name for value in graph.input}))


def _check_graph(graph, outer_types, outer_constants, outer_data_names):
    values = (*graph.input, *graph.value_info, *graph.output)
    types = outer_types | {value.name: value.type.tensor_type for value in values}
    constants = outer_constants | {tensor.name: tensor for tensor in graph.initializer}
    data_names = set(outer_data_names)  # of the tensors that depend on the values of the graph's inputs
    for node in graph.node:
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "Constant":
            constants[node.output[0]] = attributes.get("value")
        elif node.op_type == "If" or (node.op_type != "Shape" and data_names.intersection(node.input)):
            data_names.update(node.output)
        for violation in _check_node(node, attributes, types, constants, data_names):
            yield f"{node.op_type} {violation}"
        if node.op_type == "If":
            branches = (attributes["then_branch"], attributes["else_branch"])
            for then_output, else_output in zip(*(branch.output for branch in branches), strict=True):
                then_rank, else_rank = (len(value.type.tensor_type.shape.dim) for value in (then_output, else_output))
                if then_output.name == else_output.name or then_rank != else_rank:
                    yield "If has branch outputs of the same name or of different ranks"
            for branch in branches:
                yield from _check_graph(branch, types, constants, data_names)


def _check_node(node, attributes, types, constants, data_names):
    if node.op_type not in INPUT_TYPES:
        yield "is not supported"
        return
    if node.input:
        name = node.input[0]
        element_type = types[name].elem_type if name in types else constants[name].data_type
        if element_type not in INPUT_TYPES[node.op_type]:
            yield f"takes no {TensorProto.DataType.Name(element_type)}"
    output_names = list(filter(None, node.output))
    for name in output_names:
        if types[name].elem_type not in TENSORS:
            yield f"returns {TensorProto.DataType.Name(types[name].elem_type)}"
        if len(types[name].shape.dim) > MAX_RANK:
            yield f"returns more than {MAX_RANK} dimensions"
    if node.op_type in SINGLE_OUTPUT_OPERATORS and len(output_names) > 1:
        yield "has several outputs"
    for name, value in attributes.items():
        if value not in ATTRIBUTE_VALUES.get((node.op_type, name), [value]):
            yield f"has {name}={value}"
    if node.op_type in CONSTANT_AXES_OPERATORS and not constants.keys() >= set(filter(None, node.input[1:])):
        yield "has axes that are not constant"
    if any(name in data_names for index, name in enumerate(node.input) if index in SHAPE_INPUTS.get(node.op_type, [])):
        yield "has a data-dependent shape"
    top_k = constants.get(node.input[1]) if node.op_type == "TopK" else None
    if top_k is not None and onnx.numpy_helper.to_array(top_k).item() > MAX_TOP_K:
        yield f"has K above {MAX_TOP_K}"
