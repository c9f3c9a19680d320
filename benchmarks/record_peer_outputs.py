"""Record the outputs of the peers' own models, against which the tests of `weights=` compare.

make peers && .venv-peers/bin/python -m benchmarks.record_peer_outputs [yolov12n | yolov13n]

The peers' models name and shape the tensors here, so a mistake in xraydet's importers cannot reach the record. With a
model's name, only that entry is written, and a checkout of its fork must be in PYTHONPATH, as for `benchmarks.parity`.
"""

import json
import sys

import torch
from torch import Tensor

from benchmarks import peers
from tests.pretrained import generated_weights
from tests.pretrained.generated_weights import IMAGE_HEIGHT, IMAGE_WIDTH, generate_tensor
from xraydet.ops.boxes import box_cxcywh_to_xyxy, scale_boxes
from xraydet.pretrained.conversion import rename_keys

NUM_CLASSES = 3
ULTRALYTICS_NAMES = {
    "model=yolov5m model.backbone.scale=n": "yolov5n",
    "model=yolov8n": "yolov8n",
    "model=yolov9t": "yolov9t",
    "model=yolov10n": "yolov10n",
    "model=yolo11n": "yolo11n",
    "model=rtdetr_l": "rtdetr-l",
}
FORK_NAMES = {"model=yolov12m model.backbone.scale=n": "yolov12n", "model=yolov13l model.backbone.scale=n": "yolov13n"}
TRANSFORMERS_FILE_NAMES = {r"\.o_proj\.": ".out_proj.", r"\.mlp\.fc": ".fc", r"\.aifi\.": ".encoder."}


def predict_with_ultralytics(name: str, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return xyxy boxes [1, N, 4] in pixels and scores [1, N, K]."""
    model = peers.build_ultralytics_model(name, NUM_CLASSES).eval()
    _generate_weights(model.state_dict())
    if name.startswith("rtdetr"):
        boxes, logits, *_ = model(images)[1]
        return scale_boxes(box_cxcywh_to_xyxy(boxes[-1]), IMAGE_WIDTH, IMAGE_HEIGHT), logits[-1].sigmoid()
    return peers.predict_yolo_candidates(model, images)


def predict_with_transformers(images: Tensor) -> tuple[Tensor, Tensor]:
    from transformers import RTDetrConfig, RTDetrForObjectDetection

    model = RTDetrForObjectDetection(RTDetrConfig.from_dict(generated_weights.RTDETR_CONFIG)).eval()
    _generate_weights(rename_keys(model.state_dict(), TRANSFORMERS_FILE_NAMES))
    outputs = model(images)
    return scale_boxes(box_cxcywh_to_xyxy(outputs.pred_boxes), IMAGE_WIDTH, IMAGE_HEIGHT), outputs.logits.sigmoid()


def _generate_weights(state: dict[str, Tensor]) -> None:
    for key, tensor in state.items():
        tensor.copy_(generate_tensor(key, tensor.shape))


@torch.no_grad()
def main() -> None:
    images = generated_weights.generate_images() / 255
    fork_names = {overrides: name for overrides, name in FORK_NAMES.items() if name in sys.argv[1:]}
    names = fork_names or ULTRALYTICS_NAMES
    outputs = {overrides: predict_with_ultralytics(name, images) for overrides, name in names.items()}
    if not fork_names:
        outputs["transformers"] = predict_with_transformers(images)
    summaries = {
        name: [round(value, 6) for value in generated_weights.summarize_outputs(boxes / IMAGE_WIDTH, scores)]
        for name, (boxes, scores) in outputs.items()
    }
    path = generated_weights.RECORDED_OUTPUTS_PATH
    path.write_text(json.dumps(json.loads(path.read_text()) | summaries) + "\n")


if __name__ == "__main__":
    main()
