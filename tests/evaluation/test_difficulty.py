import numpy as np

from tests.evaluation.detections import BOX, DISJOINT_BOX
from tests.helpers import build_split
from xraydet.evaluation.difficulty import build_subset_masks, find_difficult_subsets, measure_clutter


def test_difficult_subsets_list_hardest_images_first():
    single_boxes = [[(0, 0, 5 + index, 10, 0, 0)] for index in range(8)]
    overlapping_boxes = [[(0, 0, 50, 50, 0, 0), (x, 0, x + 20, 20, 1, 0)] for x in (46, 47)]
    clutter = np.arange(11.0)[:, None].repeat(3, 1)
    subsets = find_difficult_subsets(build_split([*single_boxes, *overlapping_boxes, []]), clutter)
    assert {name: subset.image_indices.tolist() for name, subset in subsets.items()} == {
        "small": [0, 1, 2, 3],
        "overlap": [8],
        "clutter": [9, 8, 7],
    }
    assert np.flatnonzero(build_subset_masks(subsets, 11)["difficult"]).tolist() == [0, 1, 2, 3, 7, 8, 9]


def test_difficult_subsets_have_at_most_300_images():
    subsets = find_difficult_subsets(build_split([[(*BOX, 0, 0)] * 2] * 400), np.zeros((400, 3)))
    assert [len(subset.image_indices) for subset in subsets.values()] == [300] * 3


def test_measure_clutter_ignores_pixels_inside_boxes():
    image = np.full((100, 100, 3), 255, np.uint8)
    image[12:28:4, 12:28] = 0
    assert not measure_clutter(image, np.array([BOX])).any()
    assert measure_clutter(image, np.array([DISJOINT_BOX])).all()
