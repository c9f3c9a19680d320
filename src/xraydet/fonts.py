"""Font lookup for text that the built-in fonts cannot draw, such as Chinese class names."""

from collections.abc import Sequence
from functools import cache, lru_cache


@lru_cache(maxsize=1024)
def find_font(text: str) -> str | None:
    """Return the path of a font that has a glyph for every character of `text`, or None."""
    return next((path for path in _list_fonts() if has_glyphs(path, text)), None)


def has_glyphs(font_path: str, text: str) -> bool:
    """Return whether a font has a glyph for every character of `text` that is not whitespace."""
    return {ord(character) for character in text if not character.isspace()} <= _read_code_points(font_path)


def format_class_names(class_names: Sequence[str]) -> list[str]:
    """Return the names to draw in images and charts: `class INDEX` if no installed font can draw a name."""
    return [name if name.isascii() or find_font(name) else f"class {index}" for index, name in enumerate(class_names)]


def escape_undrawable(text: str) -> str:
    """Return `text`, with backslash escapes in place of its non-ASCII characters if no installed font can draw it."""
    return text if text.isascii() or find_font(text) else text.encode("ascii", "backslashreplace").decode()


@cache
def _list_fonts() -> list[str]:
    """Return the path of Matplotlib's default font, then those of the system's, with regular sans-serif ones first."""
    from matplotlib import font_manager  # slow to import, and ASCII text does not need it

    def get_sort_key(path: str) -> tuple[bool, bool, str]:
        name = path.lower()
        is_styled = any(style in name for style in ("bold", "italic", "oblique", "light", "thin"))
        return is_styled, "sans" not in name, name

    default_font = str(font_manager.findfont("DejaVu Sans"))
    return [default_font, *sorted(font_manager.findSystemFonts(), key=get_sort_key)]


@cache
def _read_code_points(font_path: str) -> frozenset[int]:
    """Return the Unicode code points for which a font has glyphs. An unusable font has none."""
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(font_path)
    except (OSError, RuntimeError):  # a corrupt or bitmap-only font
        return frozenset()
    if "lastresort" in font.family_name.lower().replace(" ", ""):  # it maps every code point to a placeholder glyph
        return frozenset()
    return frozenset(font.get_charmap())
