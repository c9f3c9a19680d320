"""The commands in docs/papers.md at a tiny size, its table of sizes, and the links between the pages."""

import csv
import json
import re
import shlex
from pathlib import Path

import pytest

from tests.data import formats
from tests.helpers import REPOSITORY_ROOT, SHORT_RUN_OVERRIDES, run_command, shrink_model_spec, write_file
from tests.modeling.test_sizes import VARIANTS
from xraydet.modeling import META_ARCHITECTURES

TINY_OVERRIDES = [*SHORT_RUN_OVERRIDES, "solver.epochs=1", "device=cpu", "data.limit=4"]


def read_papers_page():
    return (REPOSITORY_ROOT / "docs" / "papers.md").read_text("utf-8")


def write_datasets(root):
    formats.write_opixray(root / "opixray", formats.make_contents())
    formats.write_yolo_labelimg(root / "xpi8", formats.make_contents())
    write_file(root / "opixray/test/test_knife-1.txt", "000009")
    for index in range(10):
        formats.write_random_image(root / f"sixray/JPEGImage/P{index:05}.jpg")
        write_file(root / f"sixray/Annotation/P{index:05}.xml", formats.format_voc_xml([("Gun", 1, 2, 30, 40)]))
        objects = [{"label": "Gun", "ol_bb": [1, 2, 30, 40], "sd_bb": [3, 4, 20, 30]}]
        write_file(root / f"dvxray/P{index:05}.json", json.dumps({"objects": objects}))
        for view in ("OL", "SD"):
            formats.write_random_image(root / f"dvxray/P{index:05}_{view}.png")


def count_measured_rows(table_path):
    with table_path.open(encoding="utf-8", newline="") as file:
        return sum(not row.get("Quoted from") for row in csv.DictReader(file))


@pytest.mark.parametrize(
    ("paper", "expected_row_counts"), [("RPR-DETR", [10, 2, 4, 4, 8, 6]), ("YOLO11-ORS", [4, 5, 6, 4, 2])]
)
def test_paper_commands_produce_every_table_and_figure(paper, expected_row_counts, monkeypatch):
    # This test is about the commands. test_sizes.py covers the real sizes, which are slow.
    resolve_spec = META_ARCHITECTURES.resolve_spec
    monkeypatch.setattr(META_ARCHITECTURES, "resolve_spec", lambda spec: shrink_model_spec(resolve_spec(spec)))
    monkeypatch.setattr("xraydet.inference.backend.count_gflops", lambda model, image_size: {"total": 1.0})
    write_datasets(Path("data"))
    monkeypatch.setenv("XRAYDET_DATA", "data")
    formats.write_random_image("scans/bag.jpg")
    overrides_by_command = {
        "train": TINY_OVERRIDES,
        "profile": [*TINY_OVERRIDES, "repeats=1"],
        "report": ["resamples=100", "plots=false", "max_scans=0"],
    }
    section = read_papers_page().partition(f"## {paper}\n")[2].partition("\n## ")[0]
    for line in re.findall(r"^xraydet (.*)", section, re.MULTILINE):
        arguments = shlex.split(line)
        run_command(*arguments, *overrides_by_command.get(arguments[0], []))
        for checkpoint in Path().rglob("last.pt"):
            checkpoint.unlink()  # hundreds of megabytes each
    tables = [
        min(directory.glob("*.csv"), key=lambda path: path.stem != "scores")
        for directory in sorted(Path("outputs/report").iterdir())
    ]
    assert list(map(count_measured_rows, tables)) == expected_row_counts
    assert len(list(Path("outputs/explain").rglob("bag.jpg"))) >= 2


def test_size_tables_have_the_tested_parameter_counts():
    tables = read_papers_page() + (REPOSITORY_ROOT / "docs" / "models.md").read_text("utf-8")
    for unfused_count, fused_count, _ in VARIANTS.values():
        assert f"| {unfused_count:,} | {fused_count:,} |" in tables


def test_links_between_docs_have_targets():
    for page in [*REPOSITORY_ROOT.glob("*.md"), *(REPOSITORY_ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page, anchor)
