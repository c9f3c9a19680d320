"""The images, datasets, checkpoints and tensors that xraydet and its peers are both given."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.models import NUM_CLASSES, build_seeded_model
from xraydet.checkpoint import Checkpoint
from xraydet.config.data import DataConfig
from xraydet.config.schema import PreprocessConfig
from xraydet.data import DatasetIndex, Split
from xraydet.data.images import read_image, write_image
from xraydet.modeling import DetectionModel
from xraydet.structures import Targets

CLASS_NAMES = list("abcde")
SCANNER_SIZE = (1225, 954)  # the width and height of OPIXray's original scans
IMAGE_SIZE = 640
EXPORT_IMAGE_SIZE = 416
IMAGE_COUNT = 200

EXPERIMENTS = {"yolo": "yolo11n_opixray", "detr": "rtdetr_r18_opixray"}
BATCH_SIZES = {"yolo": 16, "detr": 4}
EPOCH_COUNT = 2  # the first epoch fills the caches, and the last is timed
IMAGE_LIST_LENGTHS = {"yolo": 96, "detr": 12, "val": 2}

EVALUATION_IMAGE_COUNT = 2000
ANNOTATIONS_PER_IMAGE = 2
DETECTIONS_PER_IMAGE = 300
SUBSET_COUNT = 3


@dataclass(frozen=True)
class BenchmarkInputs:
    """The input files and options of the CPU benchmark.

    Attributes:
        directory: Contains the generated images, labels, datasets, checkpoints and exported models.
        cropped_directory: Contains scans that are cropped to the bag.
        thread_count: Number of threads for each implementation.
        compile_peers: Whether the peers use torch.compile.
    """

    directory: Path
    cropped_directory: Path
    thread_count: int
    compile_peers: bool

    @property
    def warmup_directory(self) -> Path:
        return self.directory / "warmup"

    @property
    def originals_directory(self) -> Path:
        return self.directory / "originals"

    def get_image_directory(self, image_set: str) -> Path:
        """Return the directory of the `cropped` scans, or for any other `image_set` that of the scans with air."""
        return self.cropped_directory if image_set == "cropped" else self.directory / "images"

    def get_checkpoint_path(self, name: str) -> Path:
        return self.directory / f"{name}.pt"

    def get_dataset_path(self, name: str) -> Path:
        return self.directory / f"{name}.yaml"


def write_images(source_dataset: Path, directory: Path) -> None:
    """Write the benchmark's images into `directory`, from the validation split of a YOLO-format dataset.

    `originals/` gets up to 700 unmodified files. `images/` and `warmup/` get 200 each, resized to `SCANNER_SIZE`.
    `labels/` gets the annotations of `images/`, and `yolo.txt`, `detr.txt` and `val.txt` list the first of those.
    """
    split = DatasetIndex(DataConfig(name="yolo", root=str(source_dataset), limit=700)).get_split("val")
    (directory / "labels").mkdir(parents=True)
    (directory / "originals").mkdir()
    for image_index in range(len(split)):
        shutil.copy(split.get_image_path(image_index), directory / "originals")
    for image_index in range(2 * IMAGE_COUNT):
        subdirectory = "images" if image_index < IMAGE_COUNT else "warmup"
        image = cv2.resize(read_image(split.get_image_path(image_index)), SCANNER_SIZE)
        write_image(directory / subdirectory / f"{image_index:04}.jpg", image)
    for image_index in range(IMAGE_COUNT):
        write_yolo_labels(directory / f"labels/{image_index:04}.txt", split, image_index)
    for name, length in IMAGE_LIST_LENGTHS.items():
        lines = [f"{directory}/images/{image_index:04}.jpg\n" for image_index in range(length)]
        (directory / f"{name}.txt").write_text("".join(lines))


def write_dataset_yaml(path: Path, *, train: str, val: str = "val.txt") -> None:
    """Write the YAML file of a YOLO-format dataset. `train` and `val` are relative to its directory."""
    path.write_text(json.dumps({"train": train, "val": val, "names": CLASS_NAMES}))


def write_inputs(inputs: BenchmarkInputs, source_dataset: Path, yolo_weights: Path | None) -> None:
    """Write the images, and a dataset and a checkpoint for each model family.

    Args:
        inputs: Locates the files to write.
        source_dataset: The YAML file of a YOLO-format dataset.
        yolo_weights: A trained YOLO11n checkpoint, or None for random weights. RT-DETR's weights are always random.
    """
    write_images(source_dataset, inputs.directory)
    for family, model_name, resize_mode in (("yolo", "yolo11n", "letterbox"), ("detr", "rtdetr_r18", "stretch")):
        write_dataset_yaml(inputs.get_dataset_path(family), train=f"{family}.txt")
        if family == "yolo" and yolo_weights:
            model = Checkpoint.load(yolo_weights).build_model()
        else:
            model = build_seeded_model(f"model={model_name}")
        preprocess = PreprocessConfig(size=IMAGE_SIZE, resize=resize_mode, skip_air=True)
        save_checkpoint(inputs.get_checkpoint_path(family), model, preprocess)


def save_checkpoint(path: Path, model: DetectionModel, preprocess: PreprocessConfig) -> None:
    """Save `model` with the benchmark's classes and the peers' default score threshold."""
    thresholds = [0.25] * NUM_CLASSES
    Checkpoint(
        spec=model.spec, classes=CLASS_NAMES, preprocess=preprocess, thresholds=thresholds, model=model.state_dict()
    ).save(path)


def write_yolo_labels(path: Path, split: Split, image_index: int) -> None:
    """Write the annotations of an image of `split` as a YOLO label file."""
    ground_truth = split.get_ground_truth(image_index)
    height, width = split.image_sizes[image_index]
    normalized_boxes = (ground_truth.boxes / np.array([width, height, width, height])).clip(0, 1)
    top_left, bottom_right = np.split(normalized_boxes, 2, axis=1)
    rows = np.column_stack([ground_truth.labels % NUM_CLASSES, (top_left + bottom_right) / 2, bottom_right - top_left])
    np.savetxt(path, rows, "%g")


def make_random_batch(batch_size: int, image_size: int = IMAGE_SIZE) -> tuple[torch.Tensor, Targets]:
    """Return uint8 noise images [B, 3, H, W] with 1 to 7 random boxes each, as in a mosaic of OPIXray or SIXray."""
    rng = np.random.default_rng(0)
    box_counts = rng.integers(1, 8, batch_size)
    top_lefts = [rng.uniform(0, image_size - 150, (box_count, 2)) for box_count in box_counts]
    boxes = [np.hstack([top_left, top_left + rng.uniform(25, 150, top_left.shape)]) for top_left in top_lefts]
    images = rng.integers(256, size=(batch_size, 3, image_size, image_size), dtype=np.uint8)
    labels = [rng.integers(NUM_CLASSES, size=box_count) for box_count in box_counts]
    return torch.from_numpy(images), Targets.collate(boxes, labels)


def make_evaluation_arrays() -> tuple[np.ndarray, np.ndarray]:
    """Return random annotations and detections. A tenth of the detections are jittered copies of annotations.

    Returns:
        Annotations [N, 2, 5] as (x1, y1, x2, y2, label), and detections [N, 300, 6] as (x1, y1, x2, y2, label, score),
        sorted by descending score.
    """
    rng = np.random.default_rng(0)

    def sample_labeled_boxes(box_count: int) -> np.ndarray:
        top_left = rng.uniform(0, 800, (EVALUATION_IMAGE_COUNT, box_count, 2))
        bottom_right = top_left + rng.uniform(40, 200, top_left.shape)
        labels = rng.integers(NUM_CLASSES, size=(EVALUATION_IMAGE_COUNT, box_count))
        return np.dstack([top_left, bottom_right, labels])

    annotations = sample_labeled_boxes(ANNOTATIONS_PER_IMAGE)
    detections = sample_labeled_boxes(DETECTIONS_PER_IMAGE)
    copy_count = DETECTIONS_PER_IMAGE // 10
    copies = np.tile(annotations, (1, copy_count // ANNOTATIONS_PER_IMAGE, 1))
    copies[..., :4] += rng.uniform(-15, 15, copies[..., :4].shape)
    detections[:, : 2 * copy_count : 2] = copies  # every other one of the highest-scoring detections
    scores = np.sort(rng.random((EVALUATION_IMAGE_COUNT, DETECTIONS_PER_IMAGE)) ** 4)[:, ::-1]
    return annotations.round(), np.dstack([detections.round(), scores])
