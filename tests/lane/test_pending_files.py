import os
from pathlib import Path

import cv2
import pytest

from tests.data.dicos_files import write_dx
from tests.helpers import generate_benign_scans
from xraydet.config.schema import ViewLayout
from xraydet.lane.pending_files import FURTHER_VIEW_SECONDS, SETTLE_SECONDS, FileChange, PendingFiles

TIMEOUT_SECONDS = 30
(IMAGE,) = generate_benign_scans(1)
PNG, JPEG, BMP = (cv2.imencode(suffix, IMAGE)[1].tobytes() for suffix in (".png", ".jpg", ".bmp"))


@pytest.fixture
def pending_files():
    return PendingFiles(ViewLayout(), TIMEOUT_SECONDS, lambda path: True)


def write_file(pending_files, name, content, now=0, **flags):
    Path(name).write_bytes(content)
    pending_files.observe_change(FileChange(name, now, **flags), now)


def select_bags(pending_files, now):
    return [(ready.bag.files, ready.is_timed_out) for ready in pending_files.select_ready_bags(now)]


@pytest.mark.parametrize(
    ("name", "content", "is_closed", "expected_delay"),
    [
        ("a.png", PNG, False, 0),
        ("a.raw", JPEG, False, 0),
        ("a.bmp", BMP, True, 0),
        ("a.bmp", BMP, False, SETTLE_SECONDS),
        ("a.png", PNG[:-1], True, SETTLE_SECONDS),
        ("a.bmp", BMP[:-100] + bytes(100), False, TIMEOUT_SECONDS),
        ("a.png.part", PNG, True, TIMEOUT_SECONDS),
        (".a.png.x7Yq2z", PNG, True, TIMEOUT_SECONDS),
        ("a_OL.png", PNG, True, TIMEOUT_SECONDS),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else None,
)
def test_file_is_ready_after_expected_delay(pending_files, name, content, is_closed, expected_delay):
    write_file(pending_files, name, content, is_closed=is_closed)
    assert select_bags(pending_files, expected_delay - 0.01) == []
    assert pending_files.next_deadline == expected_delay
    assert select_bags(pending_files, expected_delay) == [([name], expected_delay == TIMEOUT_SECONDS)]


def test_timeout_counts_from_the_last_change_of_any_view(pending_files):
    write_file(pending_files, "a_OL.png", PNG)
    write_file(pending_files, "a_SD.png", b"", now=29)
    assert select_bags(pending_files, 31) == []
    write_file(pending_files, "a_SD.png", PNG, now=58)
    assert select_bags(pending_files, 58) == [(["a_OL.png", "a_SD.png"], False)]


def test_provisional_error_is_retried_after_a_change_or_the_timeout(pending_files):
    write_file(pending_files, "a.bmp", BMP[:1000], is_closed=True)
    pending_files.select_ready_bags(0)[0].files[0].has_provisional_error = True
    assert select_bags(pending_files, 29) == []
    assert select_bags(pending_files, 30) == [(["a.bmp"], True)]
    write_file(pending_files, "a.bmp", BMP, now=30, is_closed=True)
    assert select_bags(pending_files, 30) == [(["a.bmp"], False)]


def test_closed_file_stays_ready_when_a_copy_sets_its_times(pending_files):
    write_file(pending_files, "a.bmp", BMP, is_closed=True)
    os.utime("a.bmp", (1, 1))
    pending_files.observe_change(FileChange("a.bmp", 0), 0)
    assert select_bags(pending_files, 0) == [(["a.bmp"], False)]


def test_deleted_scan_times_out_unless_it_was_temporary_or_renamed(pending_files):
    for name in ("deleted.png", "renamed.png", "upload.tmp"):
        write_file(pending_files, name, PNG[:100])
        os.remove(name)
        pending_files.observe_change(FileChange(name, 0, is_moved_away=name == "renamed.png"), 0)
    assert select_bags(pending_files, TIMEOUT_SECONDS) == [(["deleted.png"], True)]


def test_file_rewritten_with_its_decided_content_is_dropped():
    pending_files = PendingFiles(ViewLayout(), TIMEOUT_SECONDS, lambda path: Path(path).read_bytes() != PNG)
    write_file(pending_files, "a.png", b"")
    assert len(pending_files) == 1
    write_file(pending_files, "a.png", PNG)
    assert select_bags(pending_files, TIMEOUT_SECONDS) == []
    assert len(pending_files) == 0


@pytest.mark.parametrize(("is_view_count_known", "expected_time"), [(False, 1 + FURTHER_VIEW_SECONDS), (True, 1)])
def test_dicos_bag_waits_for_further_views(is_view_count_known, expected_time):
    views = ViewLayout(count=2 if is_view_count_known else 1)
    pending_files = PendingFiles(views, TIMEOUT_SECONDS, lambda path: True, is_view_count_known=is_view_count_known)
    for now, name in enumerate(("x.dcs", "y.dcs")):
        assert select_bags(pending_files, now) == []
        pending_files.observe_change(FileChange(write_dx(name, PatientID="17"), now, is_closed=True), now)
    assert select_bags(pending_files, expected_time - 0.01) == []
    assert select_bags(pending_files, expected_time) == [(["x.dcs", "y.dcs"], False)]


def test_dicos_view_after_the_verdict_on_its_bag_is_reported(pending_files, caplog):
    for name, bag_id in (("x.dcs", "17"), ("y.dcs", "18"), ("z.dcs", "17")):
        pending_files.observe_change(FileChange(write_dx(name, PatientID=bag_id), 0), 0)
        pending_files.remove_bag(pending_files.select_ready_bags(FURTHER_VIEW_SECONDS)[0].bag)
    (message,) = caplog.messages
    assert message.startswith("z.dcs came after the verdict")
