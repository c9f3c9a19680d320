"""Every file under `source` gets an entry or is counted, and a bag is cleared only with all its views."""

import io
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import xraydet
from tests.data.test_image_formats import encode_bitfields_bmp
from tests.helpers import (
    FORMAT_1_CHECKPOINT,
    FORMAT_1_IMAGE,
    generate_benign_scans,
    get_error_message,
    get_tiny_overrides,
    load_json,
    load_threat_scan,
    run_command,
    write_file,
)
from xraydet.checkpoint import Checkpoint
from xraydet.config.schema import ViewLayout
from xraydet.data.images import write_image
from xraydet.workflows.sources import Sources

THREAT_IMAGE = load_threat_scan()
(BENIGN_IMAGE,) = generate_benign_scans(1)


def load_statuses(output_directory):
    return {entry["file"]: entry["status"] for entry in load_json(f"{output_directory}/predictions.json")}


def test_corrupted_threat_scans_are_never_clear(screening_checkpoint):
    Path("scans").mkdir()
    os.chdir("scans")
    write_image(Path("intact.png"), THREAT_IMAGE)
    for name in ("bag.raw", "1.2.840.10008.5.1"):
        shutil.copy("intact.png", name)
    image_12_bit = (THREAT_IMAGE * (4095 / 255)).round().astype(np.uint16)
    cv2.imwrite("u12.png", image_12_bit[..., ::-1])
    image_12_bit[:3, :3] = 65535
    cv2.imwrite("u12_hot.png", image_12_bit[..., ::-1])
    padded = np.dstack([THREAT_IMAGE, np.zeros_like(THREAT_IMAGE[..., 0])])
    tifffile.imwrite("padding.tif", padded, photometric="rgb", extrasamples=["unspecified"])
    Path("padding.bmp").write_bytes(encode_bitfields_bmp(padded[..., [2, 1, 0, 3]], (0xFF0000, 0xFF00, 0xFF)))
    Image.fromarray(padded).save("alpha0.png")
    for factor in (4, 13):
        belt = np.pad(THREAT_IMAGE, ((0, 0), (256, 256 * (factor - 2)), (0, 0)), constant_values=255)
        write_image(Path(f"belt_{factor}.png"), belt)
    equivalent_names = sorted(os.listdir())

    white = np.full_like(THREAT_IMAGE, 255)
    half_black = np.concatenate([THREAT_IMAGE[:60], np.zeros_like(THREAT_IMAGE[60:])])
    images = {
        "1x1": white[:1, :1],
        "white": white,
        "black": 255 - white,
        "half": half_black,
        "inverted": 255 - THREAT_IMAGE,
    }
    for name, image in images.items():
        write_image(Path(f"{name}.png"), image)
    Image.fromarray(white).save("frames.png", save_all=True, append_images=[Image.fromarray(THREAT_IMAGE)])
    for name, image_format, ending in (("cut.jpg", "JPEG", b"\xff\xd9"), ("zero_tail.bmp", "BMP", bytes(200_000))):
        buffer = io.BytesIO()
        Image.fromarray(THREAT_IMAGE).save(buffer, image_format)
        Path(name).write_bytes(buffer.getvalue()[: buffer.tell() // 4] + ending)
    os.chdir("..")

    get_error_message("predict", f"checkpoint={screening_checkpoint}", "source=scans", "output_dir=out")
    entries = {entry["file"]: entry for entry in load_json("out/predictions.json")}
    assert entries.keys() == set(os.listdir("scans"))
    for entry in entries.values():
        assert entry["status"] == "alarm" or (entry["status"] == "error" and entry["cause"])
    expected = np.array([detection["box"] for detection in entries["intact.png"]["detections"]])
    for name in equivalent_names:
        shift = (256, 0, 256, 0) if name.startswith("belt") else 0
        boxes = [detection["box"] for detection in entries[name]["detections"]]
        np.testing.assert_allclose(boxes, expected + shift, atol=0.5, err_msg=name)


def test_white_is_zero_tiff_matches_detections_of_black_is_zero(screening_checkpoint):
    gray = cv2.cvtColor(THREAT_IMAGE, cv2.COLOR_RGB2GRAY)
    gray[:8] = 255
    tifffile.imwrite("black16.tif", gray * np.uint16(257), photometric="minisblack")
    tifffile.imwrite("white16.tif", (255 - gray) * np.uint16(257), photometric="miniswhite")
    tifffile.imwrite("white8.tif", 255 - gray, photometric="miniswhite")
    detector = xraydet.load(screening_checkpoint, threshold=0.01)
    expected = detector("black16.tif")
    assert len(expected) > 0
    for name in ("white16.tif", "white8.tif"):
        np.testing.assert_array_equal(detector(name).scores, expected.scores)


@pytest.mark.parametrize("source", ["scans", "scans/**", "scans/*", "[scans,scans/sub]"])
def test_every_file_has_an_entry_or_is_counted(source):
    scan_names = ["a.png", ".hidden.png", "no_suffix", "sub/b.raw", ".incoming/c.png"]
    companions = ["a.txt", "sub/b.XML", "Thumbs.db", ".DS_Store", "._a.png", "__MACOSX/a.png"]
    for name in (*scan_names, *companions, "notes.docx"):
        write_file(f"scans/{name}", "text")
    for name in scan_names:
        shutil.copy(FORMAT_1_IMAGE, f"scans/{name}")
    Path("scans/gone.png").symlink_to("absent.png")
    Path("scans/gone_directory.txt").symlink_to("absent")
    Path("scans/sub/loop").symlink_to(".")
    os.mkfifo("scans/pipe.png")
    if "**" in source:
        Path("scans/sub/loop").unlink()  # glob would follow it

    message = get_error_message(
        "predict", f"checkpoint={FORMAT_1_CHECKPOINT}", f"source={source}", "draw=false", "output_dir=out"
    )
    assert "4 scans gave no result" in message
    errors = ["notes.docx", "gone.png", "gone_directory.txt", "pipe.png"]
    assert load_statuses("out") == dict.fromkeys(scan_names, "alarm") | dict.fromkeys(errors, "error")
    assert "dangling link to absent.png" in Path("out/predictions.json").read_text()
    image_files = Sources(source.strip("[]").split(","), Path("out")).image_files
    assert {os.path.relpath(file, "scans") for file in image_files} == set(scan_names)
    summary = load_json("out/summary.json")
    assert (summary["scans"], summary["companions"]) == (len(load_json("out/predictions.json")), len(companions))
    assert (summary["bags"], summary["causes"]) == ({"alarm": 5, "clear": 0, "error": 4}, {"unreadable": 4})


def test_unlistable_directory_is_an_error_and_other_scans_are_screened(monkeypatch):
    for name in ("a/1.png", "b/1.png"):
        write_image(Path("scans", name), THREAT_IMAGE)
    list_directory = os.listdir

    def deny_directory_a(path):
        if str(path).endswith("scans/a"):
            raise PermissionError(13, "Permission denied")
        return list_directory(path)

    monkeypatch.setattr(os, "listdir", deny_directory_a)
    get_error_message("predict", f"checkpoint={FORMAT_1_CHECKPOINT}", "source=scans", "output_dir=out")
    assert load_statuses("out") == {"a": "error", "b/1.png": "alarm"}


def test_sources_skip_earlier_output_but_keep_adjacent_scans():
    write_image(Path("scans/a.png"), THREAT_IMAGE)
    options = [f"checkpoint={FORMAT_1_CHECKPOINT}", "source=scans"]
    run_command("predict", *options, "output_dir=scans")
    run_command("explain", *options, "output_dir=scans/maps")
    run_command("train", *get_tiny_overrides(), "test=true", "plots=true", "solver.epochs=1", "output_dir=scans/run")
    write_image(Path("scans/run/b.png"), THREAT_IMAGE)
    for index, source in enumerate(["scans", "scans/**/*.png"]):
        run_command("predict", *options, f"source={source}", f"output_dir=scans/{index}")
        assert load_statuses(f"scans/{index}") == {"a.png": "alarm", "run/b.png": "alarm"}
        assert load_json(f"scans/{index}/summary.json")["earlier_output"] > 10


def test_unwritable_picture_keeps_all_verdicts():
    long_name = "a" * 251 + ".tif"  # its picture's name, with .png appended, is too long
    for name in (long_name, "b.png", "c.png"):
        write_image(Path("scans", name), THREAT_IMAGE)
    assert "1 picture could not be" in get_error_message(
        "predict", f"checkpoint={FORMAT_1_CHECKPOINT}", "source=scans", "output_dir=out"
    )
    assert load_statuses("out") == dict.fromkeys((long_name, "b.png", "c.png"), "alarm")
    assert ["picture_error" in entry for entry in load_json("out/predictions.json")] == [True, False, False]
    assert sorted(os.listdir("out/images")) == ["b.png", "c.png"]


def test_checkpoint_stores_view_layout_for_predict_eval_and_screen():
    for index in range(8):
        for view in ("top", "side"):
            path = Path("data", "train" if index < 6 else "val", f"{index}_{view}.png")
            write_image(path, BENIGN_IMAGE)
            write_file(path.with_suffix(".txt"), "0 0.5 0.5 0.2 0.2")
    write_file("data/classes.txt", "Knife")
    options = [option for option in get_tiny_overrides() if not option.startswith("data")]
    run_command(
        "train", *options, "data=yolo", "data.root=data", "data.views=[top,side]", "solver.epochs=1", "output_dir=run"
    )
    assert Checkpoint.load("run/best.pt").views == ViewLayout(names=["top", "side"], count=2)

    for name in ("a_top", "a_side", "b_top", "c"):
        write_image(Path(f"scans/{name}.png"), BENIGN_IMAGE)
    options = ["checkpoint=run/best.pt", "threshold=1"]
    assert "2 missing_view" in get_error_message("predict", *options, "source=scans", "output_dir=bags")
    expected = {"a_side.png": "clear", "a_top.png": "clear", "b_top.png": "error", "c.png": "error"}
    assert load_statuses("bags") == expected
    run_command("predict", *options, "source=scans", "views=[]", "output_dir=single")
    assert set(load_statuses("single").values()) == {"clear"}

    shutil.copytree("scans", "other/val")
    write_file("other/val/a_top.txt", "0 0.5 0.5 0.2 0.2")
    write_file("other/classes.txt", "Knife")
    run_command("eval", *options, "data=yolo", "data.root=other", "plots=false", "output_dir=eval")
    assert load_statuses("eval") == {f"val/{name}": status for name, status in expected.items()}

    detector = xraydet.load("run/best.pt", threshold=1)
    for views in (
        [BENIGN_IMAGE],
        [BENIGN_IMAGE, BENIGN_IMAGE],
        ["scans/a_top.png", "scans/b_top.png"],
        [BENIGN_IMAGE, None],
    ):
        assert detector.screen(views).cause == "missing_view"
    for views in ([BENIGN_IMAGE, BENIGN_IMAGE.copy()], ["scans/a_top.png", "scans/a_side.png"]):
        assert detector.screen(views).status == "clear"
    assert xraydet.load("run/best.pt", threshold=1, views=[]).screen([BENIGN_IMAGE]).status == "clear"
