from itertools import combinations

import numpy as np
import pytest

from xraydet import drawing
from xraydet.structures import Detections, GroundTruth


@pytest.mark.parametrize("box", [(0, 0, 20, 20), (140, 90, 160, 110), (280, 180, 300, 200), (0, 0, 300, 200)])
@pytest.mark.parametrize("name", ["Knife", "Nóż", "a very long class name " * 4])
def test_captions_are_inside_the_image_and_do_not_overlap(box, name, monkeypatch):
    regions = []
    draw_text = drawing._draw_text

    def record_region(region, text, origin, font_scale, color):
        assert drawing._measure_text(text, font_scale)[0] <= region.shape[1]
        assert origin[1] < region.shape[0]
        regions.append(region)
        draw_text(region, text, origin, font_scale, color)

    monkeypatch.setattr(drawing, "_draw_text", record_region)
    boxes = np.float32([box] * 6)
    detections = Detections(boxes, np.full(6, 0.5, np.float32), np.zeros(6, int))
    ground_truth = GroundTruth(boxes[:2], np.zeros(2, int), np.zeros(2, bool))
    drawing.draw_detections(np.zeros((200, 300, 3), np.uint8), detections, [name], ground_truth)
    assert len(regions) == 8
    assert not any(np.shares_memory(first, second) for first, second in combinations(regions, 2))


def test_draw_detections_draws_boxes_without_room_for_captions():
    detections = Detections(np.float32([[0, 0, 2, 2]]), np.float32([0.5]), np.zeros(1, int))
    image = drawing.draw_detections(np.zeros((3, 300, 3), np.uint8), detections, ["Knife"])
    assert tuple(image[0, 0]) == drawing.CLASS_COLORS[0]
    assert not image[:, 3:].any()
