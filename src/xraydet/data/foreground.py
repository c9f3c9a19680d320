"""Separating a bag from the uniform background (air) around it."""

import cv2
import numpy as np

MIN_TOLERANCE = 2.0
"""Gray levels by which a noise-free background may vary."""
MAX_TOLERANCE = 60.0
"""If the border's noise needs a higher tolerance, the border is not background."""
NOISE_FACTOR = 4.0
"""The peak noise in a whole image, as a multiple of the 90th percentile of pixel differences along its border."""
KERNEL_SIZE = 4
"""The side of the averaging filter, and the distance between the pixels whose difference measures the noise."""


def find_foreground_box(image: np.ndarray) -> tuple[int, int, int, int]:
    """Return the xyxy box around all pixels that differ from the image's border. It is empty if none does.

    The result is conservative. No region is dropped for being small or far from the bag, and a nonuniform border
    enlarges the box.

    Args:
        image: uint8 RGB [H, W, 3]. Its background may be light or dark.
    """
    x, y, width, height = cv2.boundingRect(compute_foreground_mask(image))
    return x, y, x + width, y + height


def compute_foreground_mask(image: np.ndarray) -> np.ndarray:
    """Return a uint8 mask [H, W] that is nonzero wherever `image` differs from the background at its border."""
    mask, is_noisy = _threshold_against_border(image)
    if is_noisy and min(image.shape[:2]) > KERNEL_SIZE:
        # Averaging reveals objects whose contrast is below the noise. It also fades their edges, hence the dilation.
        valid_range = slice(KERNEL_SIZE // 2, 1 - KERNEL_SIZE // 2)
        smoothed = cv2.boxFilter(image, cv2.CV_32F, (KERNEL_SIZE, KERNEL_SIZE))
        smoothed_mask, _ = _threshold_against_border(smoothed[valid_range, valid_range])
        mask[valid_range, valid_range] |= smoothed_mask
        mask = cv2.dilate(mask, np.ones((KERNEL_SIZE + 1, KERNEL_SIZE + 1), np.uint8))
    return mask


def _threshold_against_border(image: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return a mask of the pixels that differ from the border's median color, and whether the background is noisy."""
    edges = [np.array(edge.T, np.float32, order="C") for edge in (image[0], image[-1], image[:, 0], image[:, -1])]
    # Noise affects all four edges, and a bag rarely touches all of them, so the minimum estimates the noise.
    noise_tolerance = NOISE_FACTOR * min(_estimate_edge_noise(edge) for edge in edges)
    if noise_tolerance > MAX_TOLERANCE:
        return np.ones(image.shape[:2], np.uint8), False
    sorted_border = np.sort(np.concatenate(edges, 1))
    background = sorted_border[:, sorted_border.shape[1] // 2].astype(np.float64)
    tolerance = max(noise_tolerance, MIN_TOLERANCE)
    background_mask = cv2.inRange(image, background - tolerance, background + tolerance)
    return cv2.bitwise_not(background_mask), noise_tolerance > 0


def _estimate_edge_noise(edge: np.ndarray) -> float:
    """Return the 90th percentile of the differences between pixels KERNEL_SIZE apart on an `edge` [C, length]."""
    differences = np.sort(np.abs(edge[:, KERNEL_SIZE:] - edge[:, :-KERNEL_SIZE]).max(0))
    return float(differences[len(differences) * 9 // 10]) if len(differences) else 0
