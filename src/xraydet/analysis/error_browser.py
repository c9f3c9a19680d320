"""The data of the misses and false alarms in `report.html`: each row's boxes, and a limited number of scans."""

import base64
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import simplejpeg

from xraydet.analysis.folds import Evaluation
from xraydet.analysis.results import ERRORS_FILE
from xraydet.analysis.variant_results import VariantResults
from xraydet.data.classes import normalize_class_name
from xraydet.data.directories import get_stem
from xraydet.data.images import read_image
from xraydet.drawing import resize_longer_side
from xraydet.errors import FileError
from xraydet.evaluation.error_types import ERROR_TYPES, MISS
from xraydet.files import read_json
from xraydet.threads import prefetch_map

MAX_SCAN_SIDE = 800  # pixels
MAX_DETECTIONS_PER_SCAN = 20
JPEG_QUALITY = 70

log = logging.getLogger(__name__)


class _Box(NamedTuple):
    """An annotation, whose `score` is None, or a detection. `error` is one of ERROR_TYPES, or None if it is correct."""

    label: str
    box: list[int]
    score: float | None
    error: str | None


@dataclass
class _Scan:
    """One scan with the boxes of each row, by row index. `sources` has the white level of each of its known paths."""

    file: str
    size: tuple[int, int]
    fingerprint: str
    sources: dict[str, int | None] = field(default_factory=dict)
    boxes: dict[int, list[_Box]] = field(default_factory=dict)


def build_error_browser(results: Sequence[VariantResults], max_scans: int) -> dict[str, Any]:
    """Return the data for the script of `report.html`.

    Args:
        results: The rows. Of each, one run on each fold is shown.
        max_scans: The largest number of scans to embed.

    Returns:
        `models`, each with the number of its errors by class and type; `classes`; `scans`, each with a JPEG data URI
        or None, and the boxes of each model; and `notes`, which say what is omitted.
    """
    listings, notes = _read_listings(results)
    scans = _merge_listings(list(listings.values()))
    error_counts = [_count_errors(scans, index) for index in range(len(listings))]
    selected_scans = _select_scans(scans, max_scans)
    images = list(prefetch_map(_encode_scan, selected_scans))
    if listings:
        wrong_count = sum(any(box.error for boxes in scan.boxes.values() for box in boxes) for scan in scans)
        notes.append(
            f"This file has {len(selected_scans):,} of the {wrong_count:,} scans with an error "
            f"(max_scans={max_scans}), taken in turn from each model, class and error type, highest scores first. "
            f"A scan shows up to {MAX_DETECTIONS_PER_SCAN} detections of each model, at or above that model's alarm "
            f"threshold. Of several seeds, the first is shown. {ERRORS_FILE} in each run's directory has all errors."
        )
    if missing_count := images.count(None):
        notes.append(
            f"{missing_count:,} of the {len(images):,} selected scans have been moved or changed since the evaluation, "
            "so their boxes are drawn on a blank background. Run eval again with the current data.root."
        )
        log.warning("%s", notes[-1])
    fingerprints = [{evaluation.fingerprint for evaluation, _ in row_listings} for row_listings in listings.values()]
    return {
        "models": [{"label": label, "counts": counts} for label, counts in zip(listings, error_counts, strict=True)],
        "classes": sorted({count["label"] for counts in error_counts for count in counts}),
        "scans": [_format_scan(scan, image, fingerprints) for scan, image in zip(selected_scans, images, strict=True)],
        "notes": notes,
    }


Listing = tuple[Evaluation, list[dict[str, Any]]]
"""An evaluation, and the `images` of its `errors.json`."""


def _read_listings(results: Sequence[VariantResults]) -> tuple[dict[str, list[Listing]], list[str]]:
    """Return, by row label, the first listing of each distinct split, and a note on each row that has none."""
    listings: dict[str, list[Listing]] = {}
    notes = []
    for variant in results:
        listings_by_fingerprint: dict[str, Listing] = {}
        cause = f"it was scored before {ERRORS_FILE} existed, or that file was deleted."
        for evaluation in variant.evaluations:
            path = evaluation.directory / ERRORS_FILE
            if evaluation.fingerprint not in listings_by_fingerprint and path.exists():
                try:
                    listings_by_fingerprint[evaluation.fingerprint] = (evaluation, read_json(path)["images"])
                except (FileError, KeyError, TypeError):
                    cause = f"its {ERRORS_FILE} is corrupt."
        if listings_by_fingerprint:
            listings[variant.label] = list(listings_by_fingerprint.values())
        elif variant.evaluations:
            notes.append(f"The errors of {variant.label} are not shown: {cause} Run eval on it again.")
    return listings, notes


def _merge_listings(listings: Sequence[Sequence[Listing]]) -> list[_Scan]:
    """Return each listed scan once. A class has the first of its spellings."""
    # Equal fingerprints imply equal stems. The directories differ if a row was scored on a converted copy.
    layouts = {
        (evaluation.fingerprint, tuple(image["file"] for image in images if image["annotations"]))
        for row_listings in listings
        for evaluation, images in row_listings
    }
    has_equal_files = len(layouts) == len({fingerprint for fingerprint, _ in layouts})
    spellings: dict[str, str] = {}
    scans: dict[tuple[str, str], _Scan] = {}
    for row_index, row_listings in enumerate(listings):
        for evaluation, images in row_listings:
            settings = evaluation.metrics["settings"]
            white_level = settings.get("white_level") or settings.get("data", {}).get("white_level")
            for image in images:
                key = (evaluation.fingerprint, image["file"] if has_equal_files else get_stem(image["file"]))
                scan = scans.setdefault(key, _Scan(image["file"], (image["width"], image["height"]), key[0]))
                scan.sources.setdefault(image["path"], white_level)
                scan.boxes.setdefault(row_index, []).extend(_read_boxes(image, spellings))
    return list(scans.values())


def _read_boxes(image: dict[str, Any], spellings: dict[str, str]) -> Iterator[_Box]:
    """Yield the annotations of an entry of `errors.json`, and then its detections by descending score."""
    for entry in (*image["annotations"], *image["detections"]):
        label = spellings.setdefault(normalize_class_name(entry["label"]), entry["label"])
        error = ERROR_TYPES[MISS] if entry.get("missed") else entry.get("error")
        score = round(entry["score"], 3) if "score" in entry else None
        yield _Box(label, [round(coordinate) for coordinate in entry["box"]], score, error)


def _count_errors(scans: Sequence[_Scan], row_index: int) -> list[dict[str, Any]]:
    counts = Counter((box.label, box.error) for scan in scans for box in scan.boxes.get(row_index, ()) if box.error)
    return [{"label": label, "error": error, "count": count} for (label, error), count in counts.items()]


def _select_scans(scans: Sequence[_Scan], max_count: int) -> list[_Scan]:
    """Take scans in turn from the errors of each row, class and type, so that every filter has examples."""
    errors_by_kind: defaultdict[tuple[str, str, int], list[tuple[float, int]]] = defaultdict(list)
    for scan_index, scan in enumerate(scans):
        for row_index, boxes in scan.boxes.items():
            for box in _limit_detections(boxes):
                if box.error:
                    errors_by_kind[box.error, box.label, row_index].append((-(box.score or 0), scan_index))
    rounds = zip_longest(*map(sorted, errors_by_kind.values()))
    scan_indices = dict.fromkeys(error[1] for errors in rounds for error in errors if error)
    return [scans[index] for index in islice(scan_indices, max_count)]


def _limit_detections(boxes: Sequence[_Box]) -> Sequence[_Box]:
    return boxes[: sum(box.score is None for box in boxes) + MAX_DETECTIONS_PER_SCAN]


def _encode_scan(scan: _Scan) -> str | None:
    """Return the scan as a JPEG data URI, or None if none of its paths has a readable image of the listed size."""
    for path, white_level in scan.sources.items():
        try:
            image = read_image(path, white_level)
        except FileError:
            continue
        if image.shape[1::-1] == scan.size:
            image = resize_longer_side(image, min(MAX_SCAN_SIDE, max(scan.size)))
            content = simplejpeg.encode_jpeg(image, JPEG_QUALITY, colorsubsampling="420")
            return f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"
    return None


def _format_scan(scan: _Scan, image: str | None, fingerprints: Sequence[set[str]]) -> dict[str, Any]:
    """Return the entry of `scans`. Its `models` has None for each row whose `fingerprints` lack the scan's fold."""
    models: list[dict[str, Any] | None] = []
    for row_index, row_fingerprints in enumerate(fingerprints):
        boxes = scan.boxes.get(row_index, [])
        shown_boxes = _limit_detections(boxes)
        entry = {"boxes": [box._asdict() for box in shown_boxes], "omitted": len(boxes) - len(shown_boxes)}
        models.append(entry if scan.fingerprint in row_fingerprints else None)
    width, height = scan.size if all(scan.size) else (MAX_SCAN_SIDE, MAX_SCAN_SIDE)
    return {"file": scan.file, "width": width, "height": height, "image": image, "models": models}
