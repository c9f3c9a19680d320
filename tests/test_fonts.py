"""Class names in any script are drawn with an installed font, or as their index."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from xraydet import fonts
from xraydet.analysis.charts import write_bar_chart
from xraydet.data.images import read_image
from xraydet.drawing import draw_detections, make_image_grid
from xraydet.structures import Detections

BLANK_IMAGE = np.full((600, 600, 3), 255, np.uint8)


def write_font(path, characters):
    """Write a TrueType font whose glyphs are rectangles, with different heights for consecutive characters."""
    characters += "".join(map(chr, range(32, 127)))
    glyph_names = [".notdef", *(f"glyph{index}" for index in range(len(characters)))]
    glyphs = {}
    for index, name in enumerate(glyph_names):
        pen = TTGlyphPen(None)
        top = 900 - index % 4 * 200
        pen.moveTo((100, 0))
        for point in ((100, top), (900, top), (900, 0)):
            pen.lineTo(point)
        pen.closePath()
        glyphs[name] = pen.glyph()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(glyph_names)
    builder.setupCharacterMap(dict(zip(map(ord, characters), glyph_names[1:], strict=True)))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyph_names, (1000, 100)))
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.setupNameTable({"familyName": "Bars", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


@pytest.fixture
def system_fonts(monkeypatch):
    """The list of installed fonts, which is empty until a test adds to it."""
    paths = []
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: paths)
    for function in (fonts.find_font, fonts._list_fonts):
        function.cache_clear()
    yield paths
    for function in (fonts.find_font, fonts._list_fonts):
        function.cache_clear()


def draw_class_name(name):
    detections = Detections(np.float32([[100, 100, 300, 300]]), np.float32([0.9]), np.array([1]))
    return draw_detections(BLANK_IMAGE, detections, ["Gun", name])


def test_draw_detections_uses_class_index_without_matching_font(system_fonts):
    np.testing.assert_array_equal(draw_class_name("刀具"), draw_class_name("class 1"))


def test_format_class_names_replaces_only_undrawable_names(system_fonts):
    assert fonts.format_class_names(["Nóż", "Нож", "刀"]) == ["Nóż", "Нож", "class 2"]


def test_make_image_grid_escapes_undrawable_caption(system_fonts):
    np.testing.assert_array_equal(
        make_image_grid([BLANK_IMAGE], ["刀\udcff.png"]), make_image_grid([BLANK_IMAGE], [r"\u5200\udcff.png"])
    )


def test_installed_font_draws_chinese_names_in_images_and_charts(system_fonts):
    write_font("bars.ttf", "刀枪")
    Path("broken.ttf").write_bytes(b"not a font")
    system_fonts += [str(Path(name).absolute()) for name in ("broken.ttf", "bars.ttf")]
    images = [draw_class_name(name) for name in ("刀", "枪", "class 1", "?")]
    assert len({image.tobytes() for image in images}) == len(images)

    with warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of each missing glyph
        for name in "刀枪":
            write_bar_chart(Path(f"{name}.png"), [name], {name: [1]}, xlabel="Annotations")
    assert not np.array_equal(read_image("刀.png"), read_image("枪.png"))
