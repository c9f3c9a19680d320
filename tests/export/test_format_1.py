"""An exported file as the first release wrote it. Later releases must run it, so change nothing in its text."""

import numpy as np
import onnx
import onnx.parser
import pytest

import xraydet
from xraydet.export.formats import FORMATS
from xraydet.workflows.loading import load_model_file

METADATA_JSON = """{"format": "xraydet", "format_version": 1, "code_version": "0.1.0", "classes": ["Knife", "Gun"],
"preprocess": {"size": [128, 128], "resize": "letterbox", "white_level": null, "skip_air": true, "pad": 255},
"thresholds": [0.5, 0.25], "calibration": {"false_alarm_rate": 0.01, "confidence": 0.95, "bags": 400, "views": 2},
"seen": "BwAAAAAAAAA=", "settings": {"name": "lane", "seed": 0},
"stride": 32, "nms_iou": 0.5, "precision": "fp32", "params_fused": 6, "gflops": 0.1}"""
GRAPH = """<ir_version: 10, opset_import: ["" : 18]>
one_box (uint8[1, H, W, 3] images, int64[1, 2] corners, float[R, C] canvas, float[1] min_score)
    => (float[1, 1, 4] boxes, float[1, 1, 2] scores)
<float[1, 1, 4] box = {8, 8, 24, 16}, float[1, 1, 2] above = {0.1, 0.2}> {
    corner = Cast<to = 1>(corners)
    shift = Concat<axis = 1>(corner, corner)
    boxes = Add(box, shift)
    scores = Add(above, min_score)
}"""


@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
def test_load_format_1_export_restores_metadata_and_detections(format_name, tmp_path):
    format_module = FORMATS[format_name].import_module()
    path = tmp_path / f"model{FORMATS[format_name].suffix}"
    network = format_module.convert_graph(onnx.parser.parse_model(GRAPH), "fp32", [], {})
    format_module.write_network(network, METADATA_JSON, path)
    model = load_model_file(path)
    assert model.seen.tolist() == [7]
    assert model.calibration.views == 2

    image = np.full((256, 256, 3), 255, np.uint8)
    image[160:180, 96:110] = 0
    detections = xraydet.load(path)(image)
    assert detections.boxes.tolist() == [[80, 144, 112, 160]]
    assert detections.labels.tolist() == [1]
    assert detections.scores == pytest.approx([0.45])
