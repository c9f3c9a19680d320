"""Curves, images and hyperparameters for TensorBoard."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import simplejpeg
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from xraydet.config.base import flatten_config
from xraydet.data.images import read_image
from xraydet.drawing import draw_detections, draw_ground_truth, make_image_grid
from xraydet.engine.callbacks.base import Callback
from xraydet.engine.callbacks.validation import Validator
from xraydet.engine.trainer import Trainer
from xraydet.structures import Sample

MAX_IMAGES = 8
MAX_DETECTIONS_PER_IMAGE = 10
GRID_CELL_SIZE = 320  # pixels
JPEG_QUALITY = 85


class TensorBoardLogger(Callback):
    """Writes an event file into the run directory. Give it to the trainer of rank 0 only.

    The x axis is `trainer.step`. A resumed run hides the events that were logged after its checkpoint.

    Args:
        validator: The source of the validation images and their predictions.
    """

    _writer: SummaryWriter

    def __init__(self, validator: Validator) -> None:
        self.validator = validator
        self._used_mosaic = False
        self._should_write_batch_images = False

    def before_train(self, trainer: Trainer) -> None:
        self._writer = SummaryWriter(str(trainer.output_directory), purge_step=trainer.step + 1)
        self._write_hyperparameters(trainer)
        self._used_mosaic = _uses_mosaic(trainer, trainer.started_epoch_count - 1)

    def before_epoch(self, trainer: Trainer) -> None:
        # The images show the first batch of the run, and the first one without mosaic.
        if trainer.is_between_epochs:
            uses_mosaic = _uses_mosaic(trainer, trainer.epoch)
            self._should_write_batch_images = trainer.epoch == 0 or uses_mosaic != self._used_mosaic
            self._used_mosaic = uses_mosaic

    def after_step(self, trainer: Trainer) -> None:
        if self._should_write_batch_images:
            self._write_batch_images(trainer)
            self._should_write_batch_images = False

    def log_scalars(self, trainer: Trainer, scalars: Mapping[str, float | None]) -> None:
        for name, value in scalars.items():
            if value is not None:
                self._writer.add_scalar(name, value, trainer.step)

    def after_validation(self, trainer: Trainer, metrics: Mapping[str, Any]) -> None:
        scalars = {f"val/{key}": metrics[key] for key in ("map50", "map50_95", "precision", "recall")}
        for key in ("ap50", "ap50_95"):
            scalars |= {f"val_{key}/{name}": scores[key] for name, scores in metrics["per_class"].items()}
        self.log_scalars(trainer, scalars)
        self._write_prediction_images(trainer)

    def before_save(self, trainer: Trainer) -> None:
        self._writer.flush()

    def after_train(self, trainer: Trainer) -> None:
        self._writer.close()

    def _write_hyperparameters(self, trainer: Trainer) -> None:
        values = {
            key: value if isinstance(value, int | float | str) else str(value)
            for key, value in flatten_config(trainer.config.to_dict())
        }
        # `add_hparams` would create a second run, and limit the columns of the HParams tab to those of one model.
        _, session_start, _ = hparams(values, {})
        self._write_summary(session_start, trainer.step + 1)

    def _write_batch_images(self, trainer: Trainer) -> None:
        images = trainer.batch.images[:MAX_IMAGES].permute(0, 2, 3, 1).cpu().numpy()
        targets = trainer.batch.targets
        drawings = []
        for index, image in enumerate(images):
            valid = targets.valid[index]
            sample = Sample(image, targets.boxes[index][valid].numpy(), targets.labels[index][valid].numpy())
            drawings.append(draw_ground_truth(image, sample, trainer.metadata.classes))
        self._write_image_grid("train/batch", drawings, [""] * len(drawings), trainer.step)

    def _write_prediction_images(self, trainer: Trainer) -> None:
        split = self.validator.split
        predictions = self.validator.predictions
        assert predictions is not None
        threats_first = np.argsort(~split.has_threat, kind="stable")
        image_indices = [index for index in threats_first[:MAX_IMAGES] if index not in predictions.errors]
        drawings = []
        for index in image_indices:
            image = read_image(split.get_image_path(index), trainer.config.data.white_level)
            detections = predictions.detections[index].filter_by_score(trainer.metadata.thresholds)
            detections = detections.select(slice(MAX_DETECTIONS_PER_IMAGE))
            drawings.append(draw_detections(image, detections, split.class_names, split.get_ground_truth(index)))
        if drawings:
            captions = [split.files[index] for index in image_indices]
            self._write_image_grid("val/predictions", drawings, captions, trainer.step)

    def _write_image_grid(self, tag: str, images: list[np.ndarray], captions: list[str], step: int) -> None:
        # `add_image` would store a PNG of several times the size, whose checksum TensorBoard computes in pure Python.
        grid = make_image_grid(images, captions, tile_size=GRID_CELL_SIZE)
        height, width, channel_count = grid.shape
        content = simplejpeg.encode_jpeg(grid, JPEG_QUALITY)
        image = Summary.Image(height=height, width=width, colorspace=channel_count, encoded_image_string=content)
        self._write_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)

    def _write_summary(self, summary: Summary, step: int) -> None:
        assert self._writer.file_writer is not None
        self._writer.file_writer.add_summary(summary, step)


def _uses_mosaic(trainer: Trainer, epoch: int) -> bool:
    return trainer.loader.dataset.uses_mosaic(epoch, trainer.state.time_budget_fraction)
