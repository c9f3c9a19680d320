"""Boxes and a builder of detections, for the tests of metrics and reports."""

import numpy as np

from xraydet.structures import Detections

BOX = (10, 10, 30, 30)
DISJOINT_BOX = (60, 60, 90, 90)


def build_detections(*rows):
    """Return detections, sorted by descending score, from rows of x1, y1, x2, y2, label and score."""
    table = np.array(sorted(rows, key=lambda row: -row[5]), float).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 5], table[:, 4].astype(int))
