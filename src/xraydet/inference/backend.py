"""The network between a predictor's preprocessing and postprocessing: a PyTorch model here, a file in `export`."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xraydet.acceleration.cuda_graphs import CUDAGraphRunner
from xraydet.acceleration.foreground import CropRegion
from xraydet.acceleration.inference_model import InferenceModel
from xraydet.acceleration.onednn import is_prepacking_faster, prepack_weights
from xraydet.acceleration.runtime import Runtime
from xraydet.acceleration.weight_casting import cast_autocast_weights
from xraydet.data.preprocess import PreprocessedImage
from xraydet.evaluation.complexity import count_gflops, count_parameters
from xraydet.modeling import DetectionModel, fuse_model
from xraydet.structures import Candidates

Crops = tuple[tuple[int, int], np.ndarray]
"""The height and width of a batch's canvases, and the x and y [B, 2] of each crop on its canvas."""


def group_by_shape(images: Mapping[int, PreprocessedImage]) -> list[list[int]]:
    """Return the keys of `images`, in groups that can share a batch."""
    groups: dict[Hashable, list[int]] = {}
    for key, image in images.items():
        groups.setdefault(image.shapes, []).append(key)
    return list(groups.values())


def collate_images(
    images: Sequence[PreprocessedImage], out: np.ndarray | None = None
) -> tuple[np.ndarray, Crops | None]:
    """Return a backend's `images` and `crops` arguments, for images that have the same `shapes`.

    The pixels are written to `out`, uint8 [B, H, W, 3], if it is given.
    """
    size, canvas_size = images[0].shapes
    crops = None if size == canvas_size else (canvas_size, np.array([image.crop_origin for image in images]))
    return np.stack([image.pixels for image in images], out=out), crops


class InferenceBackend(ABC):
    """Runs a network on batches of preprocessed images.

    Attributes:
        stride: The height and width of an input must be multiples of this.
        nms_iou: The IoU threshold of the NMS that the outputs need, or None.
        device_type: `cpu` or `cuda`.
        precision: That of the arithmetic, such as `fp32`.
        thread_count: How many threads may each run their own batches. None if one batch keeps the device busy.
    """

    stride: int
    nms_iou: float | None
    device_type: str
    precision: str
    thread_count: int | None = None

    @abstractmethod
    def __call__(self, images: np.ndarray, crops: Crops | None, min_score: float) -> tuple[np.ndarray, np.ndarray]:
        """Return xyxy boxes [B, N, 4] on the canvases, and class scores [B, N, K].

        Args:
            images: uint8 RGB [B, H, W, 3].
            crops: Their positions on their canvases, or None if they are the whole canvases.
            min_score: Boxes that score less than this may be wrong.
        """

    def compute_candidates(self, images: Sequence[PreprocessedImage], min_score: float) -> Candidates:
        """Like a call, for `images` of the same `shapes`. The result stays on the device, which may still be busy."""
        boxes, scores = self(*collate_images(images), min_score)
        return Candidates(torch.from_numpy(boxes), torch.from_numpy(scores))

    @abstractmethod
    def measure_complexity(self, image_size: tuple[int, int]) -> dict[str, Any]:
        """Return `params_fused`, and the `gflops` for one image whose height and width are `image_size`."""

    @abstractmethod
    def set_single_threaded(self) -> None:
        """Run the calling thread's later batches on one core. Only a predictor's own worker threads call this."""


class TorchBackend(InferenceBackend):
    """Runs a copy of `model` with PyTorch on `runtime`, through torch.compile if `compile`.

    Attributes:
        model: The fused model, without further optimizations.
        infer: The fastest form of it, with the arguments of `InferenceModel.forward`.
    """

    def __init__(self, model: DetectionModel, runtime: Runtime, *, compile: bool = False) -> None:
        runtime = runtime.resolve_cuda_graphs(model)
        self.runtime = runtime
        self.model = runtime.move_to_device(fuse_model(model)).requires_grad_(False)
        self.stride = model.stride
        self.nms_iou = model.nms_iou
        self.device_type = runtime.device.type
        self.precision = runtime.precision
        self._is_eager_cpu = not runtime.is_cuda and not compile  # a captured graph cannot branch on the scores
        self.thread_count = torch.get_num_threads() if self._is_eager_cpu else None

        inference_model = InferenceModel(self.model)
        if runtime.precision != "fp32":
            cast_autocast_weights(inference_model, runtime)
        elif self._is_eager_cpu and is_prepacking_faster():
            prepack_weights(inference_model)

        def run_model(images: Tensor, region: CropRegion | None = None, min_score: float | None = None) -> Candidates:
            with runtime.autocast():
                return inference_model(images, region, min_score)

        self.infer: Callable[..., Candidates] = runtime.compile_function(run_model, compile)
        if runtime.cuda_graphs:
            self.infer = CUDAGraphRunner(
                run_model,
                runtime.device,
                compiled_function=self.infer if compile else None,
                model=None if model.is_capture_safe else inference_model,
                verify=not model.is_capture_safe,
            )

    def __call__(self, images: np.ndarray, crops: Crops | None, min_score: float) -> tuple[np.ndarray, np.ndarray]:
        boxes, scores = self._run_batch(torch.from_numpy(images), crops, min_score)
        return boxes.numpy(force=True), scores.numpy(force=True)

    def compute_candidates(self, images: Sequence[PreprocessedImage], min_score: float) -> Candidates:
        # PyTorch caches pinned memory, so a batch causes no page faults, and its transfer does not block the host.
        is_pinned = self.device_type == "cuda"
        batch = torch.empty(len(images), *images[0].pixels.shape, dtype=torch.uint8, pin_memory=is_pinned)
        _, crops = collate_images(images, out=batch.numpy())
        return self._run_batch(batch, crops, min_score)

    def _run_batch(self, images: Tensor, crops: Crops | None, min_score: float) -> Candidates:
        device = self.runtime.device
        crop_region = None
        if crops:
            canvas_size, corners = crops
            crop_region = CropRegion(canvas_size, torch.from_numpy(corners).to(device))
        sparse_min_score = min_score if self._is_eager_cpu and min_score else None
        # A capture in inference mode would leave the GPU's random state unusable for training.
        with torch.no_grad() if self.runtime.is_cuda else torch.inference_mode():
            batch = images.to(device, non_blocking=True).permute(0, 3, 1, 2)
            return Candidates(*self.infer(batch, crop_region, sparse_min_score))

    def measure_complexity(self, image_size: tuple[int, int]) -> dict[str, Any]:
        return {
            "params_fused": count_parameters(self.model)["total"],
            "gflops": count_gflops(self.model, image_size)["total"],
        }

    def set_single_threaded(self) -> None:
        torch.get_num_threads()  # a thread adopts the default at its first torch call, which must not come later
        torch.set_num_threads(1)
        # That call also changed the default for new threads. Another thread restores it without affecting this one.
        restoring_thread = threading.Thread(target=torch.set_num_threads, args=(self.thread_count,))
        restoring_thread.start()
        restoring_thread.join()
