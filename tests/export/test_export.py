import gc
import json
import logging
import re
import runpy
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock, patch

import cv2
import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from PIL import Image

import xraydet
from tests.export.tensorrt_parser import find_parser_violations
from tests.helpers import (
    FORMAT_1_CHECKPOINT,
    MODEL_OVERRIDES,
    REPOSITORY_ROOT,
    build_seeded_model,
    get_error_message,
    load_json,
    load_threat_scan,
    randomize_batch_norm,
    run_command,
    write_file,
)
from xraydet.checkpoint import Checkpoint
from xraydet.config.schema import PreprocessConfig
from xraydet.data.images import read_image, write_image
from xraydet.data.synthetic_generator import generate_bag
from xraydet.export import exporter
from xraydet.export.formats import FORMATS
from xraydet.export.formats.openvino import IDLE_COMPILE_USE_COUNT
from xraydet.export.onnx_graph import _TracingAdapter, convert_to_onnx
from xraydet.layers.conv import ConvNorm
from xraydet.modeling import BACKBONES
from xraydet.modeling.stages import SequentialBackbone
from xraydet.structures import Detections
from xraydet.workflows.loading import load_model_file

BAG_PATH = FORMAT_1_CHECKPOINT.with_suffix(".png")
IMAGE_SIZES = [(1225, 954), (300, 1400), (1400, 300)]
CLASS_NAMES = ["刀 & <b>", 'Gun "x"', "Scissors"]
DETR_OVERRIDES = [*MODEL_OVERRIDES["detr"], "model.backbone.name=shallow"]
INT8_IMAGE_COUNT = 12


def build_shallow_backbone(*, scale: str = "t", min_level: int = 3):
    """Five convolutions in place of YOLO11's backbone, which the YOLO model covers. Tracing time grows with depth."""
    layers = [ConvNorm(in_channels, 16, 3, stride=2) for in_channels in (3, 16, 16, 16, 16)]
    return SequentialBackbone([layers[:2], *([layer] for layer in layers[2:])], [16] * 4, min_level)


@pytest.fixture(scope="module", autouse=True)
def _register_shallow_backbone():
    with patch.dict(BACKBONES._factories), patch.dict(BACKBONES.metadata):
        BACKBONES.register("shallow")(build_shallow_backbone)
        yield


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Holds a trained `yolo.pt`, an untrained `detr.pt` with skip_air, and the images in `benign` and `threats`."""
    directory = tmp_path_factory.mktemp("export")
    updates = {"classes": CLASS_NAMES, "seen": torch.tensor([7])}
    Checkpoint.load(FORMAT_1_CHECKPOINT).model_copy(update=updates).save(directory / "yolo.pt")
    # With this seed no query is selected among background tokens, whose scores tie exactly.
    model = randomize_batch_norm(build_seeded_model(*DETR_OVERRIDES, "seed=5", num_classes=3))
    preprocess = PreprocessConfig(size=192, resize="stretch", skip_air=True, pad=255)
    Checkpoint(
        spec=model.spec, classes=CLASS_NAMES, preprocess=preprocess, thresholds=[0.001] * 3, model=model.state_dict()
    ).save(directory / "detr.pt")
    for seed in range(150):
        bag = generate_bag(np.random.default_rng(seed), 128, 3, 0.3)
        write_image(directory / ("threats" if len(bag.labels) else "benign") / f"{seed}.png", bag.image)
    return directory


@pytest.fixture(scope="module")
def get_export(input_directory):
    """A function that returns the path of an exported file. Files and graphs are cached, since tracing is slow."""
    graphs = {}

    def convert_with_cache(model, precision, signature):
        key = (model.nms_iou, precision, signature)  # nms_iou identifies the family
        if key not in graphs:
            gc.freeze()  # or each collection would traverse the objects of all earlier tests
            with patch.object(logging.getLogger("torch.__trace"), "handlers", []):  # pytest's enable a slow log
                graphs[key] = convert_to_onnx(model, precision, signature)
            gc.unfreeze()
        return onnx.load_from_string(graphs[key].SerializeToString())

    def get_export_path(family, format_name="onnx", precision="fp32"):
        output_directory = input_directory / f"{family}_{format_name}_{precision}"
        if not output_directory.exists():
            options = [f"format={format_name}", f"precision={precision}", f"output_dir={output_directory}"]
            if precision == "int8":
                options += [f"source={input_directory}/threats", f"scans={INT8_IMAGE_COUNT}"]
            elif precision == "fp16":
                options += ["skip_air=false"]  # as for a GPU
            run_command("export", f"checkpoint={input_directory}/{family}.pt", *options)
        return output_directory / f"model{FORMATS[format_name].suffix}"

    with patch.object(exporter, "convert_to_onnx", convert_with_cache):
        yield get_export_path


@pytest.fixture(scope="module")
def yolo_onnx_path(get_export):
    return get_export("yolo")


def make_padded_image(width, height):
    """Return the fixture's bag in the bottom right corner of an image of air."""
    image = np.full((height, width, 3), 252, np.uint8)
    side = min(width, height)
    image[-side:, -side:] = cv2.resize(read_image(BAG_PATH), (side, side))
    return image


def assert_same_detections(actual, expected, family="yolo"):
    assert len(actual) == len(expected) > 0
    actual_rows, expected_rows = (np.c_[x.boxes, 1000 * x.scores, 10 * x.labels] for x in (actual, expected))
    has_match = np.abs(actual_rows[:, None] - expected_rows).max(2).min(0) < 0.5
    # Near ties may be reordered, and an untrained DETR may select other background locations as its last queries.
    assert has_match.mean() >= (0.8 if family == "detr" else 1)


@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
def test_export_matches_pytorch_for_any_batch_and_image_size(input_directory, get_export, family, format_name):
    images = [make_padded_image(*size) for size in IMAGE_SIZES] + [read_image(BAG_PATH)] * 3
    for image_size in (None, (448, 320)):
        options = {"image_size": image_size, "threshold": 0.001, "device": "cpu"}
        exported = xraydet.load(get_export(family, format_name), **options)
        reference = xraydet.load(input_directory / f"{family}.pt", **options)
        assert exported.classes == CLASS_NAMES
        assert exported.preprocess == reference.preprocess
        assert exported.batch_size > 1
        for detections, image in zip(exported(images), images, strict=True):
            assert_same_detections(detections, reference(image), family)
        blank = np.full((20, 900, 3), 255, np.uint8)
        actual = exported.screen([blank])
        expected = reference.screen([blank])
        assert actual.status == expected.status
        assert len(actual.detections[0]) == len(expected.detections[0])


def wait_for_compile_threads():
    for thread in threading.enumerate():
        if thread.name == "xraydet-compiler":
            thread.join()


def test_openvino_compiles_static_shape_after_use_threshold(get_export):
    detector = xraydet.load(get_export("yolo", "openvino"))
    dynamic_detections = [detector(BAG_PATH) for _ in range(IDLE_COMPILE_USE_COUNT)]
    wait_for_compile_threads()
    cache = detector.backend._get_session()
    (static_model,) = cache._static_models.values()
    assert static_model.input("images").get_partial_shape().is_static
    assert_same_detections(detector(BAG_PATH), dynamic_detections[0])
    assert id(static_model) in cache._thread_state.requests
    assert len(detector.screen([np.full((128, 128, 3), 255, np.uint8)]).detections[0]) == 0


def test_busy_openvino_session_compiles_only_forced_shapes_and_does_not_block_exit(get_export):
    code = f"""
import sys, time
sys.modules.update(onnxruntime=None, onnx=None, nncf=None)  # inference needs only OpenVINO
import xraydet
from xraydet.data.images import read_image
from xraydet.export.formats import openvino
openvino.FORCE_COMPILE_USE_COUNT = 5
openvino.IDLE_SECONDS = 0.01
openvino.time = type("FrozenClock", (), dict(monotonic=float, sleep=time.sleep))
detector = xraydet.load({str(get_export("yolo", "openvino"))!r})
bag = read_image({str(BAG_PATH)!r})
for image in [bag[:40]] * 4 + [bag] * 5:
    detector.screen([image])
cache = detector.backend._get_session()
while not cache._static_models:
    time.sleep(0.01)
time.sleep(0.5)
print([cache._use_counts[shapes] for shapes in cache._static_models], len(cache._pending_inputs))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).strip() == "[5] 1"


@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
@pytest.mark.parametrize("passing_count", [0, 1, 5, 16, 17, 60])  # the graph's sparse branch takes up to 16
def test_sparse_box_branch_matches_pytorch_above_min_score(input_directory, get_export, format_name, passing_count):
    bag = read_image(BAG_PATH)
    reference = xraydet.load(input_directory / "yolo.pt", device="cpu").backend
    exported = xraydet.load(get_export("yolo", format_name)).backend
    for images in (np.stack([bag, bag[::-1]]), bag[None, :64, :32].copy()):
        expected_boxes, expected_scores = reference(images, None, 0)
        descending_scores = np.sort(expected_scores[0].max(1))[::-1]
        min_score = np.r_[1, descending_scores, np.zeros(60)][passing_count]
        boxes, scores = exported(images, None, min_score)
        is_passing = expected_scores.max(2) >= min_score
        np.testing.assert_allclose(scores, expected_scores, atol=1e-4)
        np.testing.assert_allclose(boxes[is_passing], expected_boxes[is_passing], atol=0.01)
        assert boxes.any() == bool(passing_count)


def write_documented_program(prelude=""):
    text = (REPOSITORY_ROOT / "docs" / "standalone.md").read_text("utf-8")
    program = re.search(r"`detect.py`:\n\n```python\n(.*?)```", text, re.DOTALL)[1]
    write_file("detect.py", prelude + program)


def test_documented_program_matches_pytorch_without_xraydet(input_directory, get_export, family):
    write_documented_program("import sys; sys.modules.update(torch=None, xraydet=None, onnx=None, openvino=None)\n")
    write_image(Path("bag.png"), make_padded_image(1225, 954))
    output = subprocess.check_output([sys.executable, "detect.py", get_export(family), "bag.png"], text=True)
    entries = [json.loads(line) for line in output.splitlines()]
    actual = Detections(
        np.array([entry["box"] for entry in entries]),
        np.array([entry["score"] for entry in entries]),
        np.array([CLASS_NAMES.index(entry["label"]) for entry in entries]),
    )
    expected = xraydet.load(input_directory / f"{family}.pt", skip_air=False, device="cpu")("bag.png")
    assert_same_detections(actual, expected, family)


@pytest.mark.parametrize(("family_name", "precision"), [("yolo", "fp32"), ("detr", "fp32"), ("detr", "fp16")])
def test_exported_graph_meets_the_rules_of_the_tensorrt_parser(get_export, family_name, precision):
    assert find_parser_violations(onnx.load(get_export(family_name, precision=precision))) == []


def test_tensorrt_rules_reject_uint8_tensors_sequences_and_data_dependent_shapes():
    graph = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        invalid (uint8[4] images, int64[1] shape) => (float[N] y) <int64 index = {0}> {
            rows = Reshape(images, shape)
            pixels = Cast<to = 1>(rows)
            parts = SplitToSequence(pixels)
            y = SequenceAt(parts, index)
        }""")
    assert find_parser_violations(graph) == [
        "Reshape takes no UINT8",
        "Reshape returns UINT8",
        "Reshape has a data-dependent shape",
        "SplitToSequence is not supported",
        "SequenceAt is not supported",
    ]


@pytest.fixture
def cuda_session_class():
    """A mock of ONNX Runtime's session class, on a simulated machine with two GPUs and the CUDA provider."""
    onnxruntime = FORMATS["onnx"].import_module().onnxruntime
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    with (
        patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 2, current_device=lambda: 0),
        patch.object(onnxruntime, "get_available_providers", return_value=providers),
        patch.object(onnxruntime, "InferenceSession", return_value=Mock(get_providers=providers.copy)) as session_class,
    ):
        yield session_class


@pytest.mark.parametrize(("device", "device_id"), [("auto", 0), ("cuda:1", 1)])
def test_onnx_backend_requests_cuda_provider_without_tf32(yolo_onnx_path, cuda_session_class, device, device_id):
    backend = xraydet.load(yolo_onnx_path, device=device).backend
    backend._get_session()
    assert (backend.device_type, backend.precision) == ("cuda", "fp32")
    (provider, options), _ = cuda_session_class.call_args.args[2]
    assert (provider, options["device_id"], options["use_tf32"]) == ("CUDAExecutionProvider", device_id, 0)
    assert cuda_session_class.call_args.kwargs == {"enable_fallback": False}


def test_onnx_backend_never_falls_back_from_cuda_to_cpu(yolo_onnx_path, cuda_session_class):
    cuda_session_class.return_value.get_providers = lambda: ["CPUExecutionProvider"]
    with pytest.raises(xraydet.UserError, match="CUDA provider did not load"):
        xraydet.load(yolo_onnx_path, device="cuda")(BAG_PATH)
    with patch("onnxruntime.get_available_providers", return_value=["CPUExecutionProvider"]):
        assert xraydet.load(yolo_onnx_path).backend.device_type == "cpu"
        with pytest.raises(xraydet.UserError, match=r"\[onnx-gpu\]"):
            xraydet.load(yolo_onnx_path, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(("format_name", "precision"), [("onnx", "fp32"), ("tensorrt", "fp32"), ("tensorrt", "fp16")])
def test_export_on_a_gpu_matches_pytorch(input_directory, get_export, family, format_name, precision):
    library = pytest.importorskip("onnxruntime" if format_name == "onnx" else "tensorrt")
    if format_name == "onnx" and "CUDAExecutionProvider" not in library.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    with patch.object(exporter, "MIN_MATCH_RATE", 0):  # rounding changes which queries an untrained DETR selects
        exported = xraydet.load(get_export(family, format_name, precision), device="cuda", threshold=0.001)
    assert exported.backend.device_type == "cuda"
    options = {"device": "cpu", "threshold": 0.001, "skip_air": exported.preprocess.skip_air}
    expected = xraydet.load(input_directory / f"{family}.pt", **options)(BAG_PATH)
    for actual in exported([BAG_PATH] * 3):
        assert actual.scores[0] == pytest.approx(expected.scores[0], rel=0.05 if precision == "fp16" else 0.002)
        if precision == "fp32":
            assert_same_detections(actual, expected, family)


def test_fp16_export_keeps_layer_norm_operators_and_scores(input_directory, get_export):
    model_proto = onnx.load(get_export("detr", precision="fp16"))
    assert model_proto.opset_import[0].version >= 17
    modules = build_seeded_model(*DETR_OVERRIDES).modules()
    layer_norm_count = sum(isinstance(module, torch.nn.LayerNorm) for module in modules)
    assert sum(node.op_type == "LayerNormalization" for node in model_proto.graph.node) >= layer_norm_count
    assert any(weight.data_type == onnx.TensorProto.FLOAT16 for weight in model_proto.graph.initializer)
    actual = xraydet.load(get_export("detr", precision="fp16"))(BAG_PATH)
    expected = xraydet.load(input_directory / "detr.pt", device="cpu", skip_air=False)(BAG_PATH)
    np.testing.assert_allclose(actual.scores[:5], expected.scores[:5], rtol=0.05)


def test_fp16_tracing_gives_aifi_layer_norms_fp32_inputs():
    adapter = _TracingAdapter(build_seeded_model(*DETR_OVERRIDES, "model/encoder=aifi"), "fp16").eval()
    with patch("torch.nn.functional.layer_norm", wraps=torch.nn.functional.layer_norm) as layer_norm, torch.no_grad():
        adapter(torch.zeros(1, 64, 64, 3, dtype=torch.uint8))
    assert {call.args[0].dtype for call in layer_norm.call_args_list} == {torch.float32}


def test_int8_export_is_smaller_and_keeps_the_top_box(get_export):
    path = get_export("yolo", "openvino", "int8")
    fp32_weights_path = get_export("yolo", "openvino").with_suffix(".bin")
    assert path.with_suffix(".bin").stat().st_size < fp32_weights_path.stat().st_size / 2
    expected = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu")(BAG_PATH)
    assert np.abs(xraydet.load(path)(BAG_PATH).boxes - expected.boxes[0]).max(1).min() < 4
    assert len(load_model_file(path).seen) == 1 + INT8_IMAGE_COUNT


def test_int8_export_can_be_calibrated(input_directory, get_export):
    source = f"source={input_directory}/benign"
    path = get_export("yolo", "openvino", "int8")
    run_command("calibrate", f"checkpoint={path}", source, "false_alarm_rate=0.2", "output_dir=lane")
    calibrated = load_model_file("lane/calibrated.xml")
    assert calibrated.precision == "int8"
    assert calibrated.calibration.false_alarm_rate == 0.2
    run_command("predict", "checkpoint=lane/calibrated.xml", source, "draw=false", "output_dir=out")
    assert np.mean([entry["status"] == "alarm" for entry in load_json("out/predictions.json")]) < 0.2


def test_int8_export_of_detr_approximates_the_top_score(get_export):
    with patch.object(exporter, "MIN_MATCH_RATE", 0):  # any rounding changes which queries an untrained DETR selects
        actual = xraydet.load(get_export("detr", "openvino", "int8"))(BAG_PATH)
    expected = xraydet.load(get_export("detr", "openvino"))(BAG_PATH)
    assert actual.scores[0] == pytest.approx(expected.scores[0], rel=0.5)


def test_eval_gives_the_same_metrics_for_export_and_checkpoint(get_export):
    data = ["data=synthetic", "data.train=1", "data.val=12", "data.test=0", "plots=false"]
    checkpoint = Checkpoint.load(FORMAT_1_CHECKPOINT)
    checkpoint.save(Path("model.pt"))
    load_model_file(get_export("yolo")).model_copy(update={"classes": checkpoint.classes}).save(Path("model.ONNX"))
    for name in ("model.pt", "model.ONNX"):
        run_command("eval", f"checkpoint={name}", *data, f"output_dir={name}_eval")
    expected = load_json("model.pt_eval/metrics.json")
    actual = load_json("model.ONNX_eval/metrics.json")
    assert expected["map50"] > 0.2
    assert actual["map50"] == pytest.approx(expected["map50"], abs=0.003)
    assert actual["gflops"] == expected["gflops"]
    assert actual["params_fused"] == expected["params_fused"]


@pytest.mark.parametrize(
    ("weight_rank", "weight_count", "factor"), [(4, 1, 1.1), (2, None, 0)], ids=["convolution", "sparse_box_branch"]
)
def test_export_that_disagrees_with_pytorch_is_not_saved(
    input_directory, get_export, weight_rank, weight_count, factor
):
    model_proto = onnx.load(get_export("yolo"))
    initializers = model_proto.graph.initializer
    weights = [weight for weight in initializers if len(weight.dims) == weight_rank and min(weight.dims) > 2]
    for weight in weights[:weight_count]:
        weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * factor, weight.name))
    with patch.object(exporter, "convert_to_onnx", return_value=model_proto):
        message = get_error_message("export", f"checkpoint={input_directory}/yolo.pt", "output_dir=out")
    assert "disagrees with PyTorch" in message
    assert not list(Path().rglob("*.onnx"))


def test_export_that_ignores_crop_position_is_not_saved(input_directory, get_export):
    build_inputs = exporter.InputSignature.build_inputs

    def build_inputs_with_zero_corners(*arguments, **options):
        inputs = build_inputs(*arguments, **options)
        return inputs | {"corners": np.zeros_like(inputs["corners"])}

    with patch.object(exporter.InputSignature, "build_inputs", build_inputs_with_zero_corners):
        message = get_error_message("export", f"checkpoint={input_directory}/detr.pt", "output_dir=out")
    assert "disagrees with PyTorch" in message


def test_export_samples_only_image_files_and_returns_its_path(input_directory, get_export):
    overrides = [f"checkpoint={input_directory}/yolo.pt", "source=scans"]
    write_file("scans/scanner.dat", "not an image")
    assert "contains no image file" in get_error_message("export", *overrides)
    shutil.copy(BAG_PATH, "scans")
    path = xraydet.export_model([*overrides, "output_dir=out"])
    assert path.samefile("out/model.onnx")


def test_export_contains_no_local_paths(get_export):
    for path in (get_export("yolo"), get_export("detr", "openvino")):
        for directory in (REPOSITORY_ROOT, sys.prefix, path.parents[1]):
            assert str(directory).encode() not in path.read_bytes()


def test_export_restores_library_log_levels(get_export):
    get_export("yolo", "openvino", "int8")
    for name in ("onnxscript", "nncf"):
        assert logging.getLogger(name).level < logging.ERROR


def test_load_rejects_invalid_files_and_options(get_export):
    Path("truncated.onnx").write_bytes(get_export("yolo").read_bytes()[:-5000])
    without_metadata = onnx.load(get_export("yolo"))
    del without_metadata.metadata_props[:]
    onnx.save(without_metadata, "without_metadata.onnx")
    for name in ("without_weights.xml", "truncated.xml"):
        shutil.copy(get_export("yolo", "openvino"), name)
    Path("truncated.bin").write_bytes(get_export("yolo", "openvino").with_suffix(".bin").read_bytes()[:5000])
    for path, options, message in [
        ("truncated.onnx", {}, "damaged"),
        ("without_metadata.onnx", {}, "not made by"),
        ("without_weights.xml", {}, r"without_weights\.bin: It is missing"),
        ("truncated.xml", {}, "damaged"),
        (get_export("yolo"), {"skip_air": True}, "export it with skip_air"),
        (get_export("yolo", "openvino"), {"device": "cuda"}, "device=cpu"),
        (get_export("yolo"), {"precision": "bf16"}, "as exported"),
        (get_export("yolo"), {"cuda_graphs": True}, "as exported"),
    ]:
        with pytest.raises(xraydet.UserError, match=message):
            xraydet.load(path, **options)


def test_export_rejects_unsupported_precision_and_int8_without_data(input_directory):
    checkpoint = f"checkpoint={input_directory}/yolo.pt"
    assert "fp32 or fp16" in get_error_message("export", checkpoint, "precision=int8")
    assert "Choose the data" in get_error_message("export", checkpoint, "format=openvino", "precision=int8")


def test_runtimes_run_without_telemetry_and_restore_process_state():
    """NNCF always disables its telemetry under pytest, so this needs a new process."""
    code = """
import os, sys
from unittest.mock import MagicMock

values_on_import = []
def record_import(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime"):
        values_on_import.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(record_import)
os.environ.pop("ORT_DISABLE_TELEMETRY", None)

import numpy as np, onnx.parser, onnxscript.optimizer
from xraydet.export.formats import openvino
graph = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["" : 18]>
    convolution (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) <float[1, 1, 1, 1] w = {2}> {y = Conv(x, w)}''')
openvino.convert_graph(graph, "int8", [{"x": np.ones((1, 1, 2, 2), np.float32)}], {})
assert "onnxruntime" not in sys.modules  # the openvino extra lacks it
import xraydet.export.formats.onnx

assert set(values_on_import) == {"1"}
assert "ORT_DISABLE_TELEMETRY" not in os.environ
assert not [name for name in sys.modules if name.startswith("openvino_telemetry")]
assert isinstance(sys.modules["nncf.telemetry.wrapper"].telemetry, MagicMock)
for name in ("convert_impl", "telemetry_utils", "utils"):
    assert sys.modules[f"openvino.tools.ovc.{name}"].tm.__name__.endswith("telemetry_stub")
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("format_name", "suffix"), [("onnx", ".onnx"), ("openvino", ".bin"), ("openvino", ".xml")])
@pytest.mark.parametrize("damage", ["zeroed_block", "one_bit"])
def test_damaged_export_does_not_load(get_export, format_name, suffix, damage):
    shutil.copytree(get_export("yolo", format_name).parent, "copy")
    path = Path("copy/model").with_suffix(suffix)
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    if damage == "zeroed_block":
        content[middle : middle + 4096] = bytes(4096)
    else:
        content[middle] ^= 1
    path.write_bytes(content)
    with pytest.raises(xraydet.UserError, match="checksum is wrong"):
        xraydet.load(Path("copy", get_export("yolo", format_name).name))


@pytest.mark.parametrize(
    ("old", "new"), [(b'"thresholds": [0.', b'"thresholds": [0.9'), (b"xraydet-sha256:", b"xraydet-sha256;")]
)
def test_export_with_altered_metadata_does_not_load(get_export, old, new):
    network = onnx.load(get_export("yolo"))
    (entry,) = network.metadata_props
    entry.value = entry.value.encode().replace(old, new).decode()
    onnx.save(network, "altered.onnx")
    with pytest.raises(xraydet.UserError, match="checksum"):
        xraydet.load("altered.onnx")


def test_xml_loads_with_crlf_line_endings_but_not_with_other_weights(get_export):
    path = get_export("yolo", "openvino")
    Path("a.xml").write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    shutil.copy(path.with_suffix(".bin"), "a.bin")
    assert_same_detections(xraydet.load("a.xml")(BAG_PATH), xraydet.load(path)(BAG_PATH))
    Path("a.bin").write_bytes(path.with_suffix(".bin").read_bytes()[::-1])
    with pytest.raises(xraydet.UserError, match=r"a\.bin is damaged or belongs to another model"):
        xraydet.load("a.xml")


@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
def test_failed_write_leaves_no_partial_export(get_export, format_name):
    model = load_model_file(get_export("yolo", format_name))
    Path("out").mkdir()
    with patch("os.fsync", side_effect=OSError(28, "No space left")), pytest.raises(xraydet.UserError, match="space"):
        model.save(Path(f"out/model{model.suffix}"))
    assert not list(Path("out").iterdir())


@pytest.fixture(scope="module")
def screening_export(screening_checkpoint, get_export, tmp_path_factory):
    """The ONNX export of a model with training statistics. It reuses the graph of `get_export("yolo")`."""
    directory = tmp_path_factory.mktemp("screening_export")
    run_command("export", f"checkpoint={screening_checkpoint}", "white_level=4095", f"output_dir={directory}")
    return directory / "model.onnx"


def test_export_tiles_and_checks_as_its_checkpoint_does(screening_checkpoint, screening_export):
    checkpoint = load_model_file(screening_checkpoint)
    model = load_model_file(screening_export)
    assert model.preprocess == checkpoint.preprocess.model_copy(update={"white_level": 4095})
    for key in ("content_limits", "views", "validation_scores"):
        assert getattr(model, key) == getattr(checkpoint, key)
    belt = np.pad(load_threat_scan(), ((0, 0), (300, 2000), (0, 0)), constant_values=255)
    assert_same_detections(xraydet.load(screening_export)(belt), xraydet.load(screening_checkpoint)(belt))
    assert xraydet.load(screening_export, threshold=1).screen([load_threat_scan()[..., ::-1]]).cause == "color"


def test_documented_program_rejects_unsupported_inputs(screening_export, capsys):
    write_documented_program()
    image = load_threat_scan()
    write_image(Path("intact.jpg"), image)
    Path("truncated.jpg").write_bytes(Path("intact.jpg").read_bytes()[:3000] + b"\xff\xd9")
    cv2.imwrite("16bit.png", image * np.uint16(16))
    cv2.imwrite("alpha.png", np.dstack([image, image[..., 0]]))
    cv2.imwritemulti("pages.tif", [image, image])
    Image.fromarray(image).save("frames.png", save_all=True, append_images=[Image.fromarray(255 - image)])
    write_image(Path("blank.png"), np.full_like(image, 255))
    write_image(Path("belt.png"), np.pad(image, ((0, 0), (0, 256), (0, 0)), constant_values=255))
    content = bytearray(screening_export.read_bytes())
    content[len(content) // 2] ^= 1
    Path("damaged.onnx").write_bytes(content)

    def run_program(model_path, image_path):
        with patch.object(sys, "argv", ["detect.py", model_path, image_path]), patch.dict("os.environ"):
            runpy.run_path("detect.py")

    run_program(screening_export, "intact.jpg")
    assert capsys.readouterr().out
    names = [
        "truncated.jpg",
        "16bit.png",
        "alpha.png",
        "pages.tif",
        "frames.png",
        "blank.png",
        "belt.png",
        "absent.png",
    ]
    cases = [("damaged.onnx", "intact.jpg")] + [(screening_export, name) for name in names]
    for model_path, image_path in cases:
        with pytest.raises(SystemExit, match="not clear"):  # a message as the exit code gives status 1
            run_program(model_path, image_path)
        assert not capsys.readouterr().out, image_path
