"""Names, ticks, bold values, quoted results and latencies in a report's tables, and their LaTeX."""

from pathlib import Path

import pytest

from tests.analysis.report_runs import build_scores, read_table, write_report, write_run
from xraydet.analysis.latex import MAX_TABULAR_ROWS, escape_latex, format_latex_table
from xraydet.analysis.published import load_published_results
from xraydet.analysis.tables import Column, Mean, Row, Table
from xraydet.errors import UserError
from xraydet.files import write_json, write_yaml


def build_model(pyramid="sppf", attention="c2psa"):
    encoder = {"name": "yolo11", "pyramid": pyramid, "attention": attention}
    return {"backbone": {"name": "yolo11"}, "encoder": encoder, "neck": {"name": "yolo11"}, "head": {"name": "yolo11"}}


def write_model_run(percent, *modules, dataset="sixray", **metrics):
    settings = {"model": build_model(*modules), "image_size": [640, 640]}
    return write_run("yolo11n_sixray", None, percent, data={"name": dataset}, settings=settings, **metrics)


def write_profile(directory, latency_ms, *modules, runtime="GPU", size=640):
    settings = {"name": None, "model": build_model(*modules), "image_size": [size, size]}
    write_yaml(Path("runs", directory, "config.yaml"), {"solver": {}})
    profile = {"latency_ms": latency_ms, "runtime": runtime, "settings": settings}
    write_json(Path("runs", directory, "profile.json"), profile)


def test_ablation_table_has_ticks_and_bold_best_values_with_ties():
    write_model_run(50, gflops=6.4)
    write_model_run(60.01, "brsp", "osem", gflops=6.5)
    write_model_run(55, "sppf", "osem", gflops=6.3)
    write_model_run(59.99, "brsp", gflops=6.6)
    lines = write_report().partition("## Ablation\n\n")[2].splitlines()
    assert lines[0].startswith("| Model | BRSP | OSEM | P |")
    rows = [[cell.strip() for cell in line.split("|")] for line in lines[2:6]]
    assert [(row[2], row[3], row[6], row[9]) for row in rows] == [
        ("", "", "50.0", "6.4"),
        ("✓", "", "**60.0**", "6.6"),
        ("", "✓", "55.0", "**6.3**"),
        ("✓", "✓", "**60.0**", "6.5"),
    ]
    assert [row["Model"] for row in read_table("scores")] == [
        "YOLO11n",
        "YOLO11-ORS",
        "YOLO11n + OSEM",
        "YOLO11n + BRSP",
    ]
    assert r"YOLO11n & \checkmark{} &  & \textbf{60.0}" in Path("out/ablation.tex").read_text()


def test_published_rows_are_marked_and_never_bold():
    write_model_run(50, subsets={"small": build_scores(10)})
    write_model_run(60, "brsp", subsets={"small": build_scores(20)})
    text = write_report(published="matching")
    assert "| *YOLO11n + BRSP*<sup>b</sup> |  | *93.4* | *89.1* | *93.2* | *72.5* |  |  | *2.72* | *6.4* |" in text
    assert "<sup>b</sup> Quoted from the YOLO11-ORS paper, Table 2." in text
    assert "| YOLO11n + BRSP | 1 | **60.0** |" in text
    assert [bool(row["Quoted from"]) for row in read_table("scores")] == [False, False, True, True]
    assert [row["mAP50:95"] for row in read_table("ablation")[2:]] == ["71.8", "72.5"]
    assert [row["mAP50:95"] for row in read_table("subsets")[2:]] == ["64.9", "64.8"]
    assert "Faster R-CNN" not in text
    assert "Faster R-CNN" in write_report(published=True)


def test_published_needs_a_dataset_of_the_papers():
    write_model_run(50, dataset="yolo")
    with pytest.raises(UserError, match=r"none on yolo.*published_dataset=NAME"):
        write_report(published=True)
    write_report(published="matching", published_dataset="opixray")
    assert read_table("scores")[1]["mAP50"] == "88.9"


def test_published_class_scores_average_to_published_map50():
    results = [result for result in load_published_results() if result.class_ap50]
    assert len(results) == 14
    for result in results:
        assert abs(sum(result.class_ap50.values()) / len(result.class_ap50) - result.values["map50"]) <= 0.1, result


def test_latency_comes_from_profiles_of_the_same_network_on_one_runtime():
    for modules in ((), ("brsp",), ("brsp", "osem")):
        write_model_run(50, *modules)
    write_profile("a", 100, runtime="CPU")
    write_profile("b", 2)
    write_profile("c", 3, "brsp")
    write_profile("d", 1, "brsp", "osem", size=320)
    assert "Latency is for one scan, on GPU." in write_report()
    assert [row["Latency (ms)"] for row in read_table("scores")] == ["2.0", "3.0", ""]


def test_names_renames_rows_by_label_or_directory():
    write_model_run(50)
    directory = write_model_run(60, "brsp")
    write_report(names=["YOLO11n=Baseline", f"{directory}=Ours"], baseline="Ours")
    assert [(row["Model"], row["Δ mAP50"]) for row in read_table("scores")] == [("Baseline", "-10.0"), ("Ours", "")]
    assert [row["Model"] for row in read_table("ablation")] == ["Baseline", "Ours"]
    for entry, message in [("Ours", "ROW=NAME"), ("other=Ours", "matches 0 rows"), (f"{directory}=YOLO11n", "2 rows")]:
        with pytest.raises(UserError, match=message):
            write_report(names=[entry])


def test_latex_table_splits_wide_and_long_tables():
    columns = [Column("Model", is_key=True), *(Column(f"class {index}", max) for index in range(20))]
    rows = [Row([f"row{index}", *[Mean(index, 1)] * 20]) for index in range(MAX_TABULAR_ROWS + 1)]
    latex = format_latex_table(Table("classes", "Classes", columns, rows))
    assert latex.count(r"\begin{tabular}") == 4
    assert [latex.count(f"class {index} ") for index in range(20)] == [2] * 20
    assert latex.count("row0 &") == 2
    assert latex.count(r"\textbf") == 20


def test_escape_latex_handles_ligatures_and_non_ascii_characters():
    assert escape_latex("a--b\n刀\0") == r"a-{}-b \xraydetchar{刀}{5200}{[}U+0000]"
