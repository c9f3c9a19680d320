"""Parser for one Pascal VOC annotation file."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.parsers import expat

from xraydet.data.datasets.geometry import compute_rotated_box_extent
from xraydet.data.datasets.labels import MAX_LABEL_BYTES, parse_floats
from xraydet.data.records import Item, Problem, Record
from xraydet.errors import FileError
from xraydet.files import read_bytes

MAX_XML_DEPTH = 32
COORDINATE_TAGS = ("xmin", "ymin", "xmax", "ymax")
SIZE_PATTERN = re.compile(r"\d{1,9}(\.0*)?")
ENCODING_MESSAGE = "The file is not UTF-8 text. Save it as UTF-8, and declare no other encoding in it."


@dataclass
class _XmlElement:
    """An XML element with its line number, which ElementTree does not record."""

    tag: str
    line_number: int
    text_chunks: list[str] = field(default_factory=list)
    children: list[_XmlElement] = field(default_factory=list)

    def find_all(self, tag: str) -> list[_XmlElement]:
        """Return the children with `tag`."""
        return [child for child in self.children if child.tag == tag]

    def iterate_descendants(self) -> Iterator[_XmlElement]:
        """Yield the elements below this one, in document order."""
        for child in self.children:
            yield child
            yield from child.iterate_descendants()

    def find_text(self, tag: str, *nested_tags: str) -> str:
        """Return the stripped text of the first descendant at a path of tags, or "" if there is none."""
        child = next((child for child in self.children if child.tag == tag), None)
        if child is None:
            return ""
        return child.find_text(*nested_tags) if nested_tags else "".join(child.text_chunks).strip()


def load_voc_annotations(record: Record, label_file: str) -> Record:
    """Return `record` with the annotations and the declared image size of a VOC file.

    An object that is marked as difficult is still a threat, so it is included. Its `<part>` boxes are not. Errors and
    warnings are stored in `problems`. They also set `threat`, so that a malformed file never makes an image benign.
    """
    record = record._replace(label_file=label_file)
    try:
        root = _parse_xml(label_file)
    except FileError as error:
        return record._replace(problems=[Problem.from_error(error)], threat=True)

    annotations = []
    problems = []
    for element in root.children:
        for descendant in element.iterate_descendants():
            if descendant.tag == "object":
                message = f"An <object> is nested in <{element.tag}>. Move it directly into <annotation>."
                problems.append(Problem(label_file, message, descendant.line_number))
        if element.tag != "object":
            continue
        try:
            if annotation := _parse_object(element):
                annotations.append(annotation)
            else:
                message = "An <object> is empty, and is skipped."
                problems.append(Problem(label_file, message, element.line_number, blocking=False))
        except ValueError as error:
            problems.append(Problem(label_file, str(error), element.line_number))

    height = root.find_text("size", "height")
    width = root.find_text("size", "width")
    has_size = SIZE_PATTERN.fullmatch(height) and SIZE_PATTERN.fullmatch(width)
    declared_size = (float(height), float(width)) if has_size else None
    has_threat = record.threat or bool(problems)
    return record._replace(items=annotations, problems=problems, labelled_size=declared_size, threat=has_threat)


def _parse_object(element: _XmlElement) -> Item | None:
    """Return the annotation of an `<object>`, or None if it is empty. Raise ValueError if it is invalid."""
    class_name = element.find_text("name")
    coordinates = [element.find_text("bndbox", tag) for tag in COORDINATE_TAGS]
    if not class_name and not any(coordinates):
        return None
    if not class_name or not all(coordinates):
        raise ValueError("An <object> requires a <name>, and a <bndbox> with xmin, ymin, xmax and ymax.")
    box_element = element.find_all("bndbox")[0]
    for parent, tags in ((element, ("name", "bndbox")), (box_element, COORDINATE_TAGS)):
        for tag in tags:
            if len(parent.find_all(tag)) > 1:
                raise ValueError(f"An <object> has several <{tag}> elements. Write one <object> for each box.")
    box = parse_floats(coordinates)
    return Item(class_name, compute_rotated_box_extent(box, _parse_rotation(element)), element.line_number)


def _parse_rotation(element: _XmlElement) -> float:
    """Return the degrees in CVAT's `rotation` attribute of an `<object>`, which FiftyOne writes as an element."""
    attributes = (attribute for parent in element.find_all("attributes") for attribute in parent.children)
    values = (attribute.find_text("value") for attribute in attributes if attribute.find_text("name") == "rotation")
    text = next(values, element.find_text("rotation")) or "0"
    try:
        degrees = float(text)
    except ValueError:
        degrees = math.nan
    if not math.isfinite(degrees):
        raise ValueError(f"The rotation of an <object> must be a finite number of degrees, got '{text:.80}'.")
    return degrees


def _parse_xml(path: str) -> _XmlElement:
    """Return the root `<annotation>` element, with all tags in lower case. Raise FileError for any other content."""
    parser = expat.ParserCreate()
    document = _XmlElement("", 0)
    element_stack = [document]

    def start_element(tag: str, _attributes: object) -> None:
        if len(element_stack) > MAX_XML_DEPTH:
            message = f"The XML elements are nested deeper than the limit of {MAX_XML_DEPTH}."
            raise FileError(path, message, parser.CurrentLineNumber)
        element = _XmlElement(tag.lower(), parser.CurrentLineNumber)
        element_stack[-1].children.append(element)
        element_stack.append(element)

    def reject_entity(*_declaration: object) -> None:
        message = "The file declares an XML entity, which is not supported. Remove the declaration."
        raise FileError(path, message, parser.CurrentLineNumber)

    parser.StartElementHandler = start_element
    parser.EndElementHandler = lambda _tag: element_stack.pop()
    parser.CharacterDataHandler = lambda text: element_stack[-1].text_chunks.append(text)
    parser.EntityDeclHandler = reject_entity
    content = read_bytes(path, MAX_LABEL_BYTES)
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        if content.decode(errors="replace").encode() != content:  # expat reports these bytes as an invalid token.
            raise FileError(path, ENCODING_MESSAGE, error.lineno) from None
        raise FileError(path, f"The file is not valid XML: {expat.ErrorString(error.code)}.", error.lineno) from None
    except (ValueError, LookupError):
        raise FileError(path, ENCODING_MESSAGE) from None
    (root,) = document.children
    if root.tag != "annotation":
        message = f"Expected the Pascal VOC root element <annotation>, got <{root.tag}>."
        raise FileError(path, message, root.line_number)
    return root
