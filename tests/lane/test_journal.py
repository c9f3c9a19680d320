import errno
import hashlib
import json
import os
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pydicom
import pytest

import xraydet
from tests.data.dicos_files import write_dx
from tests.helpers import FORMAT_1_CHECKPOINT, FORMAT_1_IMAGE, generate_benign_scans, get_error_message, load_json
from xraydet.checkpoint import Checkpoint
from xraydet.data.images import read_image, write_image
from xraydet.errors import FileError
from xraydet.inference.predictor import Predictor
from xraydet.lane.journal import Journal

(BENIGN_IMAGE,) = generate_benign_scans(1, size=160)
THREAT_IMAGE = read_image(FORMAT_1_IMAGE)
OPTIONS = [f"checkpoint={FORMAT_1_CHECKPOINT}", "source=scans", "output_dir=out"]
JOURNAL_PATH = Path("out/predictions.jsonl")


def write_scans(**images):
    for stem, image in images.items():
        write_image(Path(f"scans/{stem}.bmp"), image)


def predict_statuses(*overrides):
    return [(entry["file"], entry["status"]) for entry in xraydet.predict([*OPTIONS, *overrides]).predictions]


def hash_file(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_entries_record_time_latency_and_hashes():
    write_scans(a=THREAT_IMAGE)
    start_time = datetime.now(UTC).replace(microsecond=0)
    (entry,) = xraydet.predict([*OPTIONS, "threshold=0.01"]).predictions
    decision_time = datetime.fromisoformat(entry["time"])
    assert start_time <= decision_time <= datetime.now(UTC)
    assert 0 < entry["latency_ms"] < 1000 * (datetime.now(UTC) - start_time).total_seconds()
    assert (entry["sha256"], entry["model_sha256"]) == (hash_file("scans/a.bmp"), hash_file(FORMAT_1_CHECKPOINT))
    assert list(load_json("out/record.json")["thresholds"].values()) == [0.01] * 3


def test_rerun_screens_only_new_and_replaced_scans():
    write_scans(a=THREAT_IMAGE, b=BENIGN_IMAGE, c=BENIGN_IMAGE)
    first_statuses = predict_statuses()
    first_journal = JOURNAL_PATH.read_bytes()
    assert predict_statuses() == first_statuses
    assert JOURNAL_PATH.read_bytes() == first_journal

    old_status = os.stat("scans/b.bmp")
    write_scans(a=BENIGN_IMAGE, b=THREAT_IMAGE, c=BENIGN_IMAGE, d=BENIGN_IMAGE)
    os.utime("scans/b.bmp", ns=(old_status.st_atime_ns, old_status.st_mtime_ns))
    assert os.path.getsize("scans/b.bmp") == old_status.st_size
    assert predict_statuses("coco=true") == [
        *first_statuses,
        *(("a.bmp", "clear"), ("b.bmp", "alarm"), ("d.bmp", "clear")),
    ]
    assert [entry.get("version") for entry in load_json("out/predictions.json")] == [None] * 3 + [2, 2, None]
    assert load_json("out/summary.json")["bags"] == {"alarm": 2, "clear": 4, "error": 0}
    assert {result["file_name"] for result in load_json("out/coco_results.json")} == {"b.bmp"}
    assert (read_image("out/images/b.bmp.png") == BENIGN_IMAGE).all()
    assert (read_image("out/images/a.bmp.v2.png") == BENIGN_IMAGE).all()


def test_repaired_scan_gets_a_new_verdict_and_exit_status():
    write_scans(a=BENIGN_IMAGE)
    os.truncate("scans/a.bmp", 1000)
    for _ in range(2):
        assert "1 scan gave no result" in get_error_message("predict", *OPTIONS)
    write_scans(a=BENIGN_IMAGE)
    assert predict_statuses() == [("a.bmp", "error"), ("a.bmp", "clear")]


def test_replaced_view_is_not_paired_with_a_decided_one():
    write_scans(a_OL=THREAT_IMAGE, a_SD=BENIGN_IMAGE)
    predict_statuses()
    write_scans(a_OL=BENIGN_IMAGE)
    assert "1 missing_view" in get_error_message("predict", *OPTIONS)
    assert [entry["status"] for entry in load_json("out/predictions.json")] == ["alarm", "alarm", "error"]


def test_journal_cut_at_any_byte_keeps_exactly_the_complete_bags():
    write_scans(a=BENIGN_IMAGE, b_OL=BENIGN_IMAGE, b_SD=BENIGN_IMAGE)
    expected = predict_statuses()
    content = JOURNAL_PATH.read_bytes()
    first_line = content.splitlines(keepends=True)[0]
    for length in range(len(content)):
        JOURNAL_PATH.write_bytes(content[:length])
        scan_count = Journal(JOURNAL_PATH, sync=False).scan_count
        if length == len(content) - 1:  # only the final newline is missing
            assert (JOURNAL_PATH.read_bytes(), scan_count) == (content, 3)
        else:
            assert JOURNAL_PATH.read_bytes() == first_line * scan_count
            assert scan_count == (length >= len(first_line.rstrip()))
    JOURNAL_PATH.write_bytes(content[:-2])
    assert predict_statuses() == expected


def test_run_killed_before_its_first_verdict_continues():
    write_scans(a=BENIGN_IMAGE)
    predict_statuses()
    shutil.rmtree("out/images")
    for path in Path("out").glob("*.json*"):
        path.unlink()
    assert predict_statuses("threshold=1") == [("a.bmp", "clear")]
    assert load_json("out/record.json")["thresholds"]["Knife"] == 1


def test_failed_write_leaves_no_partial_bag(monkeypatch):
    write_scans(a=BENIGN_IMAGE)
    (entry,) = xraydet.predict(OPTIONS).predictions
    content = JOURNAL_PATH.read_bytes()
    journal = Journal(JOURNAL_PATH, sync=True)

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(FileError, match="No space left"):
        journal.append_bag([entry | {"file": "b.bmp"}])
    assert JOURNAL_PATH.read_bytes() == content
    assert list(journal.file_names) == ["a.bmp"]


def test_journal_saved_by_an_editor_is_read_and_a_damaged_one_is_kept():
    write_scans(a=BENIGN_IMAGE, b=THREAT_IMAGE)
    expected = predict_statuses("coco=true")
    content = JOURNAL_PATH.read_bytes()
    JOURNAL_PATH.write_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n\r\n"))
    assert predict_statuses("coco=true") == expected
    for edited_content in (content.rstrip(), content + b"\0" * 9):
        JOURNAL_PATH.write_bytes(edited_content)
        assert Journal(JOURNAL_PATH, sync=False).scan_count == 2
        assert JOURNAL_PATH.read_bytes() == content
    json_array = b"[" + b",".join(content.splitlines()) + b"]"
    for damaged_content in (content[5:], content.replace(b"\n", b"\r"), json_array, content.replace(b"clear", b"ok")):
        JOURNAL_PATH.write_bytes(damaged_content)
        assert "predictions.jsonl, line 1: It is not an entry" in get_error_message("predict", *OPTIONS)
        assert JOURNAL_PATH.read_bytes() == damaged_content


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("threshold=0.9", "thresholds"),
        ("checkpoint=other.pt", "model_sha256"),
        ("source=.", "source_directory"),
        ("views=[]", "views"),
        ("draw=false", "draw"),
    ],
)
def test_rerun_with_other_options_is_refused(override, key):
    write_scans(a=BENIGN_IMAGE)
    Checkpoint.load(FORMAT_1_CHECKPOINT).save(Path("other.pt"))
    predict_statuses()
    stored_files = {
        path: path.read_bytes() for path in (JOURNAL_PATH, Path("out/record.json"), Path("out/config.yaml"))
    }
    assert f"differs from this one in {key}." in get_error_message("predict", *OPTIONS, override)
    assert {path: path.read_bytes() for path in stored_files} == stored_files


def test_scan_replaced_while_the_model_runs_is_not_cleared(monkeypatch):
    write_scans(a=BENIGN_IMAGE)
    detect_images = Predictor._detect_images

    def replace_scan(*arguments):
        write_scans(a=THREAT_IMAGE)
        return detect_images(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "_detect_images", replace_scan)
        get_error_message("predict", *OPTIONS)
    assert "changed while it was read" in json.loads(JOURNAL_PATH.read_text())["error"]
    assert predict_statuses() == [("a.bmp", "error"), ("a.bmp", "alarm")]


def test_each_bag_gets_one_report_even_if_it_is_screened_again():
    write_scans(a=BENIGN_IMAGE)
    write_dx("scans/x.dcs", BENIGN_IMAGE, PatientID="../17")
    write_dx("scans/y.dcs", THREAT_IMAGE, PatientID="../17")
    options = [*OPTIONS, "tdr=true", "output_dir=scans/out"]
    xraydet.predict(options)
    os.truncate("scans/out/predictions.jsonl", 10)
    shutil.copytree("scans/out/tdr", "scans/reports")
    write_scans(b_OL=BENIGN_IMAGE)
    assert "1 bag gave no result" in get_error_message("predict", *options)
    decisions = {
        entry["file"]: pydicom.dcmread(Path("scans/out", entry["report"])).AlarmDecision
        for entry in load_json("scans/out/predictions.json")
    }
    assert decisions == {"a.bmp": "CLEAR", "b_OL.bmp": "UNKNOWN", "x.dcs": "ALARM", "y.dcs": "ALARM"}
    assert len(os.listdir("scans/out/tdr")) == 3


def test_dicos_bag_with_fewer_images_than_view_count_is_not_cleared():
    Path("scans").mkdir()
    write_dx("scans/x.dcs", BENIGN_IMAGE, PatientID="17")
    assert "1 missing_view" in get_error_message("predict", *OPTIONS, "view_count=2")
