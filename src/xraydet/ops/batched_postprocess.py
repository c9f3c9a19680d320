"""Selecting the detections of a whole batch on its device, with the results of `select_detections`."""

import numpy as np
import torch
from torch import Tensor

from xraydet.ops.boxes import compute_iou
from xraydet.ops.postprocess import MAX_DETECTIONS, MAX_NMS_CANDIDATES, needs_nms, select_detections
from xraydet.structures import Candidates, Detections

MIN_DEVICE_BATCH_SIZE = 4
"""A smaller batch is copied to the host in two transfers, since selection on the device launches dozens of kernels."""
NMS_BLOCK_SIZE = 512
"""The number of candidates of each image whose pairwise overlaps are computed at once."""
ITERATIONS_PER_SYNCHRONIZATION = 4


def select_batch_detections(
    candidates: Candidates, *, min_score: float, nms_iou: float | None
) -> list[Detections | None]:
    """Return each image's detections in the network's input pixels, or None if one of its candidates is not finite.

    `min_score` and `nms_iou` are those of `select_detections`.
    """
    is_on_device = not candidates.scores.is_cpu and len(candidates.scores) >= MIN_DEVICE_BATCH_SIZE
    select = select_on_device if is_on_device else select_on_host
    return select(candidates, min_score=min_score, nms_iou=nms_iou)


def select_on_host(candidates: Candidates, *, min_score: float, nms_iou: float | None) -> list[Detections | None]:
    """Implement `select_batch_detections` image by image. It sorts only the high scores, which suits a CPU."""

    def select_image_detections(boxes: np.ndarray, scores: np.ndarray) -> Detections | None:
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
            return None
        rows, labels = select_detections(boxes, scores, min_score=min_score, nms_iou=nms_iou)
        return Detections(boxes[rows], scores[rows, labels], labels)

    return list(map(select_image_detections, candidates.boxes.numpy(force=True), candidates.scores.numpy(force=True)))


def select_on_device(candidates: Candidates, *, min_score: float, nms_iou: float | None) -> list[Detections | None]:
    """Implement `select_batch_detections` with tensor operations, and transfer only the selected rows to the host.

    The device is synchronized twice, and about twice more for each block of NMS, whatever the batch size.
    """
    boxes, scores = candidates
    is_finite = boxes.isfinite().flatten(1).all(1) & scores.isfinite().flatten(1).all(1)
    flat_scores = scores.amax(-1) if nms_iou is None else scores.flatten(1)
    is_candidate = (flat_scores >= min_score) & is_finite[:, None]
    counts = torch.where(is_finite, is_candidate.sum(1), -1).tolist()
    length = min(max(counts), MAX_NMS_CANDIDATES if needs_nms(nms_iou) else MAX_DETECTIONS)
    if length <= 0:
        return [Detections.create_empty() if count == 0 else None for count in counts]

    order = flat_scores.argsort(dim=1, descending=True, stable=True)[:, :length]
    if nms_iou is None:
        box_indices = order
        labels = scores.argmax(-1).gather(1, order)
    else:
        box_indices = order // scores.shape[2]
        labels = order % scores.shape[2]
    columns = (_gather_rows(boxes, box_indices), labels[..., None].float(), flat_scores.gather(1, order)[..., None])
    rows = torch.cat(columns, -1)  # [B, length, 6]
    is_kept = is_candidate.gather(1, order)
    if needs_nms(nms_iou):
        is_kept = _run_nms(rows, is_kept, nms_iou)

    tables = _gather_first_kept_rows(rows, is_kept).numpy(force=True)
    return [None if count < 0 else _build_detections(table) for count, table in zip(counts, tables, strict=True)]


def _build_detections(table: np.ndarray) -> Detections:
    """Convert one image's result of `_gather_first_kept_rows`. The arrays are copies, so the batch can be freed."""
    is_kept = table[:, 4] >= 0
    return Detections(table[is_kept, :4], table[is_kept, 5], table[is_kept, 4].astype(np.int64))


def _gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Return [B, M, C]: for each image, those of `rows` [B, N, C] that are at `indices` [B, M]."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))


def _gather_first_kept_rows(rows: Tensor, is_kept: Tensor) -> Tensor:
    """Return the first MAX_DETECTIONS of each image's `rows` that `is_kept` marks, padded with rows of -1."""
    indices = is_kept.byte().argsort(dim=1, descending=True, stable=True)[:, :MAX_DETECTIONS]
    return torch.where(is_kept.gather(1, indices)[..., None], _gather_rows(rows, indices), -1)


def _run_nms(rows: Tensor, is_candidate: Tensor, iou_threshold: float) -> Tensor:
    """Return a mask [B, N] of the rows that class-wise NMS keeps. It is valid up to each image's MAX_DETECTIONS-th.

    Args:
        rows: [B, N, 6]: x1, y1, x2, y2, label and score, by descending score.
        is_candidate: bool [B, N]. Each image's candidates precede its other rows.
        iou_threshold: The IoU above which a kept row suppresses a later one.
    """
    is_kept = is_candidate.clone()
    for start in range(0, rows.shape[1], NMS_BLOCK_SIZE):
        block = slice(start, start + NMS_BLOCK_SIZE)
        if start > 0:
            is_unfinished = is_candidate[:, start] & (is_kept[:, :start].sum(1) < MAX_DETECTIONS)
            if not is_unfinished.any():
                break
            survivors = _gather_first_kept_rows(rows[:, :start], is_kept[:, :start])
            is_kept[:, block] &= ~_find_overlaps(survivors, rows[:, block], iou_threshold).any(1)
        overlaps = _find_overlaps(rows[:, block], rows[:, block], iou_threshold)
        is_kept[:, block] = _resolve_suppression(overlaps.triu(1), is_kept[:, block])
    return is_kept


def _find_overlaps(rows1: Tensor, rows2: Tensor, iou_threshold: float) -> Tensor:
    """Return bool [B, M, N]: which of `rows1` [B, M, 6] and `rows2` [B, N, 6] have one label and a higher IoU."""
    ious = compute_iou(rows1[:, :, None, :4], rows2[:, None, :, :4])
    return (ious > iou_threshold) & (rows1[:, :, None, 4] == rows2[:, None, :, 4])


def _resolve_suppression(suppresses: Tensor, is_candidate: Tensor) -> Tensor:
    """Return the candidates [B, N] that greedy NMS keeps, if row i suppresses row j where `suppresses[b, i, j]`.

    A candidate is kept exactly if no kept row suppresses it. Since `suppresses` is strictly upper triangular, that rule
    has one fixed point, and iterating it takes as many steps as the longest chain of overlaps has boxes.
    """
    is_kept = is_candidate
    while True:
        for _ in range(ITERATIONS_PER_SYNCHRONIZATION):
            was_kept = is_kept
            is_kept = is_candidate & ~(suppresses & was_kept[..., None]).any(1)
        if torch.equal(is_kept, was_kept):
            return is_kept
