import json
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import pytest
import torch

import xraydet
from tests.helpers import (
    FORMAT_1_CHECKPOINT,
    FORMAT_1_IMAGE,
    generate_benign_scans,
    get_error_message,
    load_json,
    start_command,
    wait_for_output,
)
from xraydet.lane import change_feed
from xraydet.workflows.sources import Sources

THREAT_PNG = FORMAT_1_IMAGE.read_bytes()
BENIGN_PNG = cv2.imencode(".png", generate_benign_scans(1)[0][..., ::-1])[1].tobytes()
OPTIONS = [f"checkpoint={FORMAT_1_CHECKPOINT}", "source=scans", "output_dir=scans/out"]
WAIT_TIMEOUT_SECONDS = 60

pytestmark = pytest.mark.skipif(os.name != "posix", reason="The tests send POSIX signals.")


def wait_until(condition):
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_text(path):
    return Path(path).read_text() if os.path.exists(path) else ""


def wait_for_entries(count):
    wait_until(lambda: read_text("scans/out/predictions.jsonl").count("\n") >= count)


def wait_for_log(text):
    wait_until(lambda: text in read_text("scans/out/log.txt"))


def watch_during(write_scans, *overrides):
    """Watch in this process while `write_scans` runs on a thread, and return each entry's file and outcome."""
    has_returned = threading.Event()

    def write_scans_and_stop():
        try:
            wait_until(lambda: has_returned.is_set() or "Watching" in read_text("scans/out/log.txt"))
            write_scans()
        finally:
            if not has_returned.is_set():
                os.kill(os.getpid(), signal.SIGTERM)

    Path("scans").mkdir(exist_ok=True)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(write_scans_and_stop)
        try:
            result = xraydet.predict([*OPTIONS, "watch=true", *overrides])
        finally:
            has_returned.set()
        future.result()
    return sorted((entry["file"], entry.get("cause", entry["status"])) for entry in result.predictions)


def test_watch_waits_for_pieces_and_views_and_times_out():
    def write_scans():
        Path("scans/a_OL.png").write_bytes(BENIGN_PNG)
        Path("scans/lone_OL.png").write_bytes(BENIGN_PNG)
        Path("scans/damaged.png").write_bytes(THREAT_PNG[:-2000])
        Path("scans/notes.txt").write_text("not a scan")
        Path("scans/day").mkdir()
        Path("scans/day/b.png.part").write_bytes(THREAT_PNG)
        bmp = cv2.imencode(".bmp", cv2.imread(str(FORMAT_1_IMAGE)))[1].tobytes()
        for piece in (slice(1000), slice(1000, -1), slice(-1, None)):
            for name, content in (("a_SD.png", THREAT_PNG), ("c.bmp", bmp)):
                with open(f"scans/{name}", "ab") as file:
                    file.write(content[piece])
            time.sleep(0.05)
        os.rename("scans/day/b.png.part", "scans/day/b.png")
        wait_for_entries(4)
        os.utime("scans/a_OL.png")
        Path("scans/day/b.png").write_bytes(BENIGN_PNG)
        wait_for_entries(7)

    assert watch_during(write_scans, "timeout_seconds=3") == [
        *(("a_OL.png", "alarm"), ("a_SD.png", "alarm"), ("c.bmp", "alarm"), ("damaged.png", "unreadable")),
        *(("day/b.png", "alarm"), ("day/b.png", "clear"), ("lone_OL.png", "missing_view")),
    ]
    assert read_text("scans/out/log.txt").count("Alarm for") == 3


def test_watch_without_notifications_survives_an_outage(monkeypatch):
    monkeypatch.setattr(change_feed.ChangeFeed, "on_any_event", lambda *_: None)
    monkeypatch.setattr(change_feed, "MIN_LISTING_INTERVAL_SECONDS", 0.02)
    Path("share").mkdir()
    Path("share/a.png").write_bytes(THREAT_PNG)

    def write_scans():
        wait_for_entries(1)
        os.rename("share", "offline")
        wait_for_log("is not accessible")
        Path("offline/b.png").write_bytes(BENIGN_PNG)
        os.rename("offline", "share")
        wait_for_entries(2)

    assert watch_during(write_scans, "source=share") == [("a.png", "alarm"), ("b.png", "clear")]


def test_killed_watcher_is_continued_by_a_plain_run_and_ctrl_c_exits_cleanly():
    Path("scans").mkdir()
    for index, stop_signal in enumerate((signal.SIGKILL, signal.SIGINT)):
        process = start_command("predict", *OPTIONS, "watch=true")
        try:
            wait_for_output(process, "Watching")
            Path(f"scans/{index}.png").write_bytes(THREAT_PNG)
            wait_for_entries(index + 1)
            process.send_signal(stop_signal)
            process.communicate(timeout=WAIT_TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert process.returncode == 0
    assert load_json("scans/out/summary.json")["bags"]["alarm"] == 2
    shutil.copy(FORMAT_1_IMAGE, "scans/2.png")
    entries = xraydet.predict(OPTIONS).predictions
    assert [entry["file"] for entry in entries] == ["0.png", "1.png", "2.png"]
    assert len({json.dumps(entry["detections"]) for entry in entries}) == 1


@pytest.mark.parametrize(("value", "expected"), [(torch.nan, "not finite"), (0, "same scores for different bags")])
def test_watch_refuses_a_model_that_fails_its_self_test(value, expected):
    content = torch.load(FORMAT_1_CHECKPOINT, weights_only=True)
    next(iter(content["model"].values())).fill_(value)
    torch.save(content, "broken.pt")
    Path("scans").mkdir()
    assert expected in get_error_message("predict", *OPTIONS, "watch=true", "checkpoint=broken.pt")


def test_watch_refuses_a_missing_directory():
    assert "There is no directory" in get_error_message("predict", *OPTIONS, "source=typo", "watch=true")


@pytest.mark.parametrize("pattern", ["a", "a/*", "a/*.png", "*/day", "**/*.png", "a/1.png", "[b]"])
def test_is_scan_agrees_with_listing(pattern):
    names = ("a/1.png", "a/.2.png", "a/3.jpg", "a/4.txt", "a/day/5.png", "ab/6.png", "[b]/7.png", "b/8.png")
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    sources = Sources([pattern], Path("out"))
    assert {path for path in map(os.path.abspath, names) if sources.is_scan(path)} == set(sources.files)
