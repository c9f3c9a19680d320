import pytest

from tests.data.formats import format_voc_xml, write_random_image
from tests.helpers import build_dataset, write_file
from xraydet.data.identity import ImageResolver
from xraydet.errors import UserError

FILES = ["a.jpg", "day1/a.jpg", "day2/a.jpg", "day1/scans/b.jpg", "day2/c.png", "day2/c.jpg", "d.1.jpg", "e.jpg"]


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("a.jpg", ["a.jpg"]),
        (".\\day1\\a.jpg", ["day1/a.jpg"]),
        ("/old/root/day2/a.jpg", ["day2/a.jpg"]),
        ("../scans/b.jpg", ["day1/scans/b.jpg"]),
        ("day2/a", ["day2/a.jpg"]),
        ("a", ["a.jpg", "day1/a.jpg", "day2/a.jpg"]),
        ("c", ["day2/c.png", "day2/c.jpg"]),
        ("c.png", ["day2/c.png"]),
        ("b.txt", ["day1/scans/b.jpg"]),
        ("d.1", ["d.1.jpg"]),
        ("e.1", []),
        ("f.jpg", []),
    ],
)
def test_resolver_returns_the_best_matches(reference, expected):
    for strict in (False, True):
        assert [FILES[index] for index in ImageResolver(FILES).find_indices(reference, strict=strict)] == expected


def test_resolver_ignores_a_wrong_directory_unless_strict():
    assert ImageResolver(FILES).find_indices("day2/scans/b.jpg") == [3]
    assert ImageResolver(FILES).find_indices("day2/scans/b.jpg", strict=True) == []


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("identity") / "data"
    for file in ("a.jpg", "day1/a.jpg", "day2/a.jpg", "day1/b.jpg", "old/day1/c.jpg"):
        write_random_image(root / file)
        write_file((root / file).with_suffix(".xml"), format_voc_xml([("Gun", 1, 2, 30, 40)]))
    return root


def read_listed_files(root, line):
    write_file("lists/val.txt", line.format(root=root))
    return list(build_dataset("voc", root, lists="lists").get_split("val").files)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("{root}/a.jpg", "a.jpg"),
        ("{root}/day2/a.jpg", "day2/a.jpg"),
        ("C:\\scans\\day2\\a.jpg", "day2/a.jpg"),
        ("/moved/data/a.jpg", "a.jpg"),
        ("day1/a", "day1/a.jpg"),
        ("b.jpg", "day1/b.jpg"),
    ],
)
def test_split_list_resolves_line_to_one_image(root, line, expected):
    assert read_listed_files(root, line) == [expected]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a", r"matches several images: a\.jpg, day1/a\.jpg, day2/a\.jpg"),
        ("day2/b.jpg", r"no labeled image 'day2/b\.jpg'\. If the line means day1/b\.jpg"),
        ("day3/a.jpg", "no labeled image"),
        ("day1/c.jpg", "no labeled image"),
        ("old/day1/b.jpg", "no labeled image"),
        ("{root}/old/day1/b.jpg", "no labeled image"),
    ],
)
def test_split_list_with_wrong_directory_matches_no_other_image(root, line, message):
    with pytest.raises(UserError, match=rf"val\.txt, line 1: .*{message}"):
        read_listed_files(root, line)


def test_empty_split_lists_are_refused(root):
    with pytest.raises(UserError, match=r"The lists in data\.lists=.* are empty"):
        read_listed_files(root, "\n")
