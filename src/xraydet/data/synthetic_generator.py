"""Synthetic X-ray scans of bags: polygons of three materials, rendered by the Beer-Lambert law."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from xraydet.structures import Sample

BENIGN_PROBABILITY = 0.2
SUBPIXEL_BITS = 4

ORGANIC, INORGANIC, METAL = range(3)
ABSORPTION = np.array([[0.08, 0.5, 1.3], [1.0, 0.3, 1.1], [1.7, 1.1, 0.3]], np.float32)
"""[material, RGB] absorption per unit of thickness. Scanners show organic matter as orange, light inorganic matter as
green, and metal as blue."""


class Part(NamedTuple):
    """A piece of an object, of one material and one thickness."""

    material: int
    thickness: float
    polygons: list[np.ndarray]  # each [N, 2], in units of the object's length. A polygon inside another is a hole


def _make_ellipse(center_x: float, center_y: float, width: float, height: float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    return np.c_[center_x + width / 2 * np.cos(angles), center_y + height / 2 * np.sin(angles)]


def _make_rectangle(center_x: float, center_y: float, width: float, height: float) -> np.ndarray:
    return np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (width / 2, height / 2) + (center_x, center_y)


def _make_knife() -> list[Part]:
    blade = np.array([[-0.1, -0.09], [0.5, -0.09], [0.3, 0.06], [-0.1, 0.1]])
    handle = _make_rectangle(-0.3, -0.02, 0.4, 0.14)
    return [Part(METAL, 0.9, [blade]), Part(ORGANIC, 1.2, [handle])]


def _make_gun() -> list[Part]:
    barrel = _make_rectangle(0, -0.22, 0.95, 0.2)
    grip = np.array([[-0.45, -0.12], [-0.18, -0.12], [-0.25, 0.35], [-0.5, 0.35]])
    trigger_guard = [_make_ellipse(-0.08, -0.04, 0.26, 0.22), _make_ellipse(-0.08, -0.04, 0.16, 0.13)]
    return [Part(METAL, 1.5, [barrel]), Part(METAL, 0.9, [grip]), Part(METAL, 1.0, trigger_guard)]


def _make_scissors() -> list[Part]:
    blade = [np.array([[-0.22, 0.1], [0.5, -0.2], [-0.18, 0.19]])]
    ring = [_make_ellipse(-0.34, 0.19, 0.32, 0.27), _make_ellipse(-0.34, 0.19, 0.19, 0.14)]
    return [
        Part(METAL, 1.1, [polygon * (1, y_sign) for polygon in polygons])
        for y_sign in (1, -1)
        for polygons in (blade, ring)
    ]


THREAT_FACTORIES: dict[str, Callable[[], list[Part]]] = {
    "Knife": _make_knife,
    "Gun": _make_gun,
    "Scissors": _make_scissors,
}
"""The factory of each threat class, by class name and in the order of the labels."""


def generate_bag(rng: np.random.Generator, size: int, max_items: int, item_size: float) -> Sample:
    """Render one scan of a bag with clutter and, unless it is benign, some threats.

    Args:
        rng: The source of all random numbers.
        size: Height and width of the image in pixels.
        max_items: Maximum number of threats.
        item_size: Mean length of a threat, as a fraction of `size`.
    """
    thickness_map = np.zeros((size, size, len(ABSORPTION)), np.float32)

    width, height = rng.uniform(0.78, 0.92, 2)
    outline = _make_rectangle(0, 0, width, height)
    bag_parts = [Part(ORGANIC, 0.25, [outline]), Part(INORGANIC, 0.5, [outline, outline * 0.97])]
    _add_object(thickness_map, bag_parts, rng, length=1, max_offset=0.02, angle=rng.normal(0, 0.08))
    for _ in range(rng.integers(6, 14)):
        _add_clutter_object(thickness_map, rng)

    threat_count = 0 if rng.random() < BENIGN_PROBABILITY else rng.integers(1, max_items + 1)
    labels = rng.integers(len(THREAT_FACTORIES), size=threat_count)
    factories = list(THREAT_FACTORIES.values())
    max_offset = 0.42 - item_size / 2
    boxes = []
    for label in labels:
        length = item_size * rng.uniform(0.75, 1.25)
        angle = rng.uniform(0, 2 * np.pi)
        parts = factories[label]()
        boxes.append(_add_object(thickness_map, parts, rng, length=length, max_offset=max_offset, angle=angle))

    transmission = np.exp(-thickness_map @ ABSORPTION)
    image = (252 * transmission + rng.normal(0, 2, (size, size, 1))).clip(0, 255).astype(np.uint8)
    return Sample(image, np.array(boxes, np.float32).reshape(-1, 4), labels)


def _add_clutter_object(thickness_map: np.ndarray, rng: np.random.Generator) -> None:
    material = int(rng.choice(3, p=(0.5, 0.3, 0.2)))
    make_polygon = (_make_ellipse, _make_rectangle)[rng.integers(2)]
    polygon = make_polygon(0, 0, 1, rng.uniform(0.1, 0.9))
    length = rng.uniform(0.05, 0.2 if material == METAL else 0.4)
    part = Part(material, rng.uniform(0.2, 0.8), [polygon])
    _add_object(thickness_map, [part], rng, length=length, max_offset=0.28, angle=rng.uniform(0, np.pi))


def _add_object(
    thickness_map: np.ndarray,
    parts: list[Part],
    rng: np.random.Generator,
    *,
    length: float,
    max_offset: float,
    angle: float,
) -> np.ndarray:
    """Add an object to `thickness_map` [size, size, material] at a random position, and return its xyxy box.

    `length`, and `max_offset` from the image's center, are fractions of the image's side. `angle` is in radians.
    """
    size = len(thickness_map)
    matrix = size * length * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    center = size * (0.5 + rng.uniform(-max_offset, max_offset, 2))
    all_polygons = []
    for part in parts:
        polygons = [polygon @ matrix + center for polygon in part.polygons]
        fixed_point_polygons = [((polygon - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32) for polygon in polygons]
        mask = np.zeros((size, size), np.uint8)
        cv2.fillPoly(mask, fixed_point_polygons, 255, cv2.LINE_AA, shift=SUBPIXEL_BITS)
        thickness_map[..., part.material] += mask * np.float32(part.thickness * rng.uniform(0.8, 1.2) / 255)
        all_polygons += polygons
    vertices = np.concatenate(all_polygons).clip(0, size)
    return np.r_[vertices.min(0), vertices.max(0)]
