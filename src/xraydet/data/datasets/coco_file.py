"""Parsing one COCO annotation file. An invalid annotation is a problem of its image, not of the whole file."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, AliasPath, BaseModel, Field, FiniteFloat, TypeAdapter, ValidationError

from xraydet.data.classes import normalize_class_name
from xraydet.data.datasets.geometry import compute_rotated_box_extent
from xraydet.data.identity import format_candidates
from xraydet.data.records import Item, Problem, Record
from xraydet.errors import FileError

CocoId = int | str
"""An id as the file spells it. Ids are compared as text, so 7 matches "7" but not "007"."""

_ID_ADAPTER: TypeAdapter[CocoId] = TypeAdapter(CocoId)
_POLYGONS_ADAPTER: TypeAdapter[list[list[float]]] = TypeAdapter(list[list[FiniteFloat]])
# FiftyOne moves CVAT's attributes into the annotation itself.
_ROTATION_KEYS = AliasChoices(AliasPath("attributes", "rotation"), "rotation")


class _CocoImage(BaseModel):
    id: CocoId
    file_name: Annotated[str, Field(pattern=r"^[^\x00\n]+$", coerce_numbers_to_str=True)]
    height: float | None = None
    width: float | None = None


class _CocoAnnotation(BaseModel):
    category_id: CocoId
    bbox: list[float] | None = None  # x, y, width, height
    segmentation: Any = None
    area: Any = None  # An invalid value is ignored, since only AP by size uses it.
    iscrowd: bool | None = False
    rotation: FiniteFloat | None = Field(None, validation_alias=_ROTATION_KEYS)


class _CocoCategory(BaseModel):
    id: CocoId
    name: Annotated[str, Field(coerce_numbers_to_str=True)]
    supercategory: Any = None


class _CocoContent(BaseModel):
    images: list[Any]
    annotations: list[Any] | None = None  # FiftyOne omits it if no sample has been labeled.
    categories: list[_CocoCategory]


class CocoFile(NamedTuple):
    """The content of one annotation file.

    Attributes:
        records: One for each valid entry of `images`. `Record.image` is the unresolved `file_name`.
        categories: The class name of each category id.
        problems: The errors and warnings that belong to no image.
    """

    records: list[Record]
    categories: dict[CocoId, str]
    problems: list[Problem]


def parse_coco_file(content: Any, path: Path) -> CocoFile:
    """Convert the parsed JSON `content` of the file at `path`.

    Raises:
        FileError: If it lacks `images` or `categories`, or a category is invalid.
    """
    try:
        coco = _CocoContent.model_validate(content)
    except ValidationError as error:
        raise FileError(path, f"The file is not a COCO annotation file. {_describe_error(error)}") from None
    file = str(path)
    problems: list[Problem] = []
    class_names = _index_class_names(coco.categories, file, problems)
    images = _parse_images(coco.images, file, problems)
    items: dict[str, list[Item]] = {str(image.id): [] for image in images}  # by image id
    image_problems = _find_repeated_image_ids(images, file)
    used_category_ids = set()
    orphan_descriptions = []
    for index, entry in enumerate(coco.annotations or ()):
        image_id = _parse_image_id(entry)
        if image_id not in items:
            orphan_descriptions.append(f"annotations.{index} (image_id {image_id or 'is missing'})")
            continue
        try:
            annotation = _CocoAnnotation.model_validate(entry)
            used_category_ids.add(str(annotation.category_id))
            items[image_id].append(_build_item(annotation, class_names))
        except ValueError as error:
            image_problems[image_id].append(Problem(file, _describe_error(error, "annotations", index)))
    if orphan_descriptions:
        message = f"These annotations match no image: {format_candidates(orphan_descriptions)}. Add their images."
        problems.append(Problem(file, message))
    if coco.annotations is None:
        problems.append(Problem(file, "The file has no `annotations`, so its images are unlabeled.", blocking=False))

    categories = _select_categories(coco.categories, used_category_ids, file, problems)
    records = []
    for image in images:
        record_problems = [
            problem._replace(message=f"{problem.message} This affects the image {image.file_name}.")
            for problem in image_problems.get(str(image.id), ())
        ]
        record = Record(
            image.file_name,
            None if coco.annotations is None else items[str(image.id)],
            label_file=file,
            threat=any(problem.blocking for problem in record_problems),
            labelled_size=(image.height, image.width) if image.height and image.width else None,
            image_id=image.id,
            problems=record_problems or (),
            categories=categories,
        )
        records.append(record)
    return CocoFile(records, categories, problems)


def _describe_error(error: ValueError, *location: str | int) -> str:
    """Return a sentence with the cause of `error`, and its path in the JSON content, which starts with `location`."""
    cause = str(error)
    if isinstance(error, ValidationError):
        details = error.errors()[0]
        location += details["loc"]
        cause = "Input should be an object" if details["type"] == "model_type" else details["msg"]
    return f"At {'.'.join(map(str, location)) or 'the top level'}: {cause}."


def _index_class_names(categories: Sequence[_CocoCategory], file: str, problems: list[Problem]) -> dict[str, str]:
    """Return the class name for the text of each category id, and append a warning for each repeated entry."""
    class_names: dict[str, str] = {}
    for category in categories:
        key = str(category.id)
        if key not in class_names:
            class_names[key] = category.name
        elif class_names[key] == category.name:
            problems.append(Problem(file, f"The category id {key} ({category.name}) is repeated.", blocking=False))
        else:
            raise FileError(
                file, f"The category id {key} is both {class_names[key]} and {category.name}. Make the ids unique."
            )
    return class_names


def _select_categories(
    categories: Sequence[_CocoCategory], used_ids: set[str], file: str, problems: list[Problem]
) -> dict[CocoId, str]:
    """Return the class name of each category id, except for the unused root category that Roboflow adds."""
    parent_names = {str(category.supercategory) for category in categories}
    class_names = {
        category.id: category.name
        for category in categories
        if str(category.id) in used_ids or category.name not in parent_names or category.supercategory != "none"
    }
    for name, count in Counter(map(normalize_class_name, class_names.values())).items():
        if count > 1:
            message = f"{count} category ids have the name '{name}', and are read as one class."
            problems.append(Problem(file, message, blocking=False))
    return class_names


def _parse_images(entries: Sequence[Any], file: str, problems: list[Problem]) -> list[_CocoImage]:
    """Return the valid entries of `images`, and append to `problems` for each other one."""
    images = []
    for index, entry in enumerate(entries):
        try:
            images.append(_CocoImage.model_validate(entry))
        except ValidationError as error:
            problems.append(Problem(file, _describe_error(error, "images", index)))
    return images


def _find_repeated_image_ids(images: Sequence[_CocoImage], file: str) -> defaultdict[str, list[Problem]]:
    """Return a blocking problem for the text of each id that different `file_name`s share."""
    id_counts = Counter(str(image.id) for image in images)
    file_names: defaultdict[str, set[str]] = defaultdict(set)
    for image in images:
        if id_counts[str(image.id)] > 1:
            file_names[str(image.id)].add(image.file_name)
    problems: defaultdict[str, list[Problem]] = defaultdict(list)
    for image_id, names in file_names.items():
        if len(names) > 1:
            message = f"The image id {image_id} belongs to {format_candidates(sorted(names))}. Make the ids unique."
            problems[image_id].append(Problem(file, message))
    return problems


def _parse_image_id(entry: Any) -> str | None:
    """Return the text of the `image_id` of an entry of `annotations`, or None if it has no valid one."""
    try:
        return str(_ID_ADAPTER.validate_python(entry["image_id"]))
    except (TypeError, KeyError, ValidationError):
        return None


def _build_item(annotation: _CocoAnnotation, class_names: Mapping[str, str]) -> Item:
    class_name = class_names.get(str(annotation.category_id))
    if class_name is None:
        raise ValueError(f"category_id {annotation.category_id} is not in `categories`")
    area = annotation.area if isinstance(annotation.area, int | float) and 0 < annotation.area < math.inf else None
    return Item(class_name, _compute_box(annotation), crowd=bool(annotation.iscrowd), area=area)


def _compute_box(annotation: _CocoAnnotation) -> tuple[float, ...]:
    """Return (x1, y1, x2, y2) from `bbox`, or from the polygons if `bbox` is absent, empty or all zeros."""
    bbox = annotation.bbox or []
    if not any(bbox) and annotation.segmentation:
        return _compute_polygon_extent(annotation.segmentation)
    if len(bbox) != 4:
        raise ValueError(f"Expected a bbox [x, y, width, height], or an empty bbox and a polygon, got bbox {bbox}")
    x, y, width, height = bbox
    box = (x, y, x + width, y + height)
    # The bbox of a polygon or mask already contains the rotated shape.
    if annotation.rotation and not annotation.segmentation:
        return compute_rotated_box_extent(box, annotation.rotation)
    return box


def _compute_polygon_extent(segmentation: Any) -> tuple[float, ...]:
    message = "bbox is empty, and segmentation is not a list of polygons [x1, y1, x2, y2, x3, y3, ...]"
    try:
        polygons = _POLYGONS_ADAPTER.validate_python(segmentation)
    except ValidationError:
        raise ValueError(message) from None
    if any(len(polygon) < 6 or len(polygon) % 2 for polygon in polygons):
        raise ValueError(message)
    x_values = [x for polygon in polygons for x in polygon[::2]]
    y_values = [y for polygon in polygons for y in polygon[1::2]]
    return min(x_values), min(y_values), max(x_values), max(y_values)
