"""The rows of the CPU benchmark."""

from typing import NamedTuple


class BenchmarkCase(NamedTuple):
    """One comparison of xraydet with a peer.

    Attributes:
        title: The row's label.
        workload: Name of a function in both `xraydet_workloads` and `peer_workloads`.
        arguments: Its arguments after the `BenchmarkInputs`.
        target_ratio: The target for the peer's time divided by xraydet's.
        thread_count: Overrides `--threads`.
    """

    title: str
    workload: str
    arguments: tuple[str, ...]
    target_ratio: float
    thread_count: int | None = None


CASES = {
    "batches": BenchmarkCase("A mosaic batch of 16, on one core", "time_batch_loading", (), 2, thread_count=1),
    "loss-yolo": BenchmarkCase("YOLO loss, forward and backward", "time_loss", ("yolo",), 2),
    "loss-detr": BenchmarkCase("DETR loss, forward and backward", "time_loss", ("detr",), 2),
    "epoch-yolo": BenchmarkCase("YOLO11n epoch", "time_epoch", ("yolo",), 1.7),
    "epoch-detr": BenchmarkCase("RT-DETR-R18 epoch", "time_epoch", ("detr",), 1.3),
    "load-yolo-air": BenchmarkCase("YOLO11n file to boxes, with air", "time_inference", ("yolo", "air"), 2),
    "load-yolo-warm": BenchmarkCase("The same, after 200 other scans", "time_inference", ("yolo", "warm"), 2),
    "load-detr-air": BenchmarkCase("RT-DETR-R18 file to boxes, with air", "time_inference", ("detr", "air"), 2),
    "load-yolo-cropped": BenchmarkCase(
        "YOLO11n file to boxes, cropped scans", "time_inference", ("yolo", "cropped"), 1.3
    ),
    "load-detr-cropped": BenchmarkCase(
        "RT-DETR-R18 file to boxes, cropped scans", "time_inference", ("detr", "cropped"), 1.3
    ),
    "predict-air": BenchmarkCase("YOLO11n predict command, with air", "build_predict_command", ("air",), 2),
    "predict-cropped": BenchmarkCase(
        "YOLO11n predict command, cropped scans", "build_predict_command", ("cropped",), 1.2
    ),
    "onnx": BenchmarkCase("YOLO11n file to boxes, ONNX Runtime", "time_exported_model", ("onnx",), 2),
    "openvino": BenchmarkCase("The same, OpenVINO", "time_exported_model", ("openvino",), 2),
    "int8": BenchmarkCase("The same, OpenVINO in INT8", "time_exported_model", ("int8",), 2),
    "best": BenchmarkCase("Our INT8 against the peer on PyTorch", "time_exported_model", ("best",), 3.5),
    "scoring": BenchmarkCase("Evaluating 2,000 scans and 3 subsets", "time_evaluation", (), 5),
}

TRAINING_WORKLOADS = ("time_batch_loading", "time_loss", "time_epoch")
INTERLEAVED_WORKLOADS = (*TRAINING_WORKLOADS, "time_inference")
"""The others are one indivisible call, or would compile in the background during the other process's time slice."""
