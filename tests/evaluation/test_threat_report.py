"""Threat detection reports, against the structure and values of those that the Stratovan toolkit writes."""

import os
import sys
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import get_args

import numpy as np
import pydicom
import pytest

from tests.data.dicos_files import DX_CLASS, write_dx
from xraydet.data.dicos.parser import is_threat_report
from xraydet.data.views import Bag
from xraydet.errors import UserError
from xraydet.evaluation.decision import Decision
from xraydet.evaluation.threat_report import write_threat_report
from xraydet.faults import Cause
from xraydet.structures import Detections

pytestmark = pytest.mark.filterwarnings("error:::pydicom")

# Each element is its tag, its VR and, where the toolkit's value applies to our report too, that value.
# Brackets enclose the items of a sequence.
TOOLKIT_REPORT = """
    00020000:UL 00020001:OB 00020002:UI=1.2.840.10008.5.1.4.1.1.501.3 00020003:UI 00020004:CS=V03 00020010:UI
    00020012:UI 00020013:SH
    00080012:DA 00080013:TM 00080016:UI=1.2.840.10008.5.1.4.1.1.501.3 00080018:UI 00080020:DA 00080021:DA 00080023:DA
    00080030:TM 00080031:TM 00080033:TM 00080060:CS=TDR 00080070:LO 00080080:LO=unknown 00080081:ST=unknown
    00081010:SH=unknown 00081040:LO 00081090:LO
    00081110:SQ [ 00081150:UI=1.2.840.10008.5.1.4.1.1.501.2.2 00081155:UI=1.2.3.4 ]
    00100020:LO 00100021:LO=unknown 00100022:CS=TEXT 00100040:CS=U 00101002:SQ [ ]
    00181000:LO=unknown 00181020:LO 00181200:DA 00181201:TM
    0020000D:UI 0020000E:UI 00200010:SH=unknown 00200013:IS=1 00200052:UI 00201040:LO
    40101011:SQ [ {threats} ]
    40101024:CS=SUCCESS 40101027:CS=MACHINE 40101029:LO 4010102B:DT=20270107212218.757159+0000 40101031:CS={decision}
    40101033:US={count} 40101034:US={count} 4010103A:CS=V03 40101042:CS=BAGGAGE 40101044:CS=SUCCESSFUL
    40101048:CS=OPERATIONAL 40101064:SQ [ ] 40101069:FL=5.0 4010106D:CS=NO 40101075:FD=10.0
"""
TOOLKIT_THREAT = """
    40101010:US=1
    40101037:SQ [
        0008114A:SQ [ 00081150:UI=1.2.840.10008.5.1.4.1.1.501.2.2 00081155:UI=1.2.3.4 ]
        40101001:SQ [ 40101004:FL=[10.0,5.0,0.0] 40101005:FL=[20.0,8.0,1.0] 40101006:OB=None ]
    ]
    40101038:SQ [
        40101012:CS=PI 40101013:LT=knife 40101014:CS=NO_INTERFERENCE 40101015:CS=THREAT 40101016:FL=0.8999999761581421
    ]
    40101080:DT 40101081:DT 40101082:FL
"""
DECISION_TIME = datetime(2027, 1, 7, 22, 22, 18, 757159, timezone(timedelta(hours=1)))
KNIFE = Detections(boxes=np.float32([[10, 5, 30, 13]]), scores=np.float32([0.9]), labels=np.int64([0]))
EMPTY = Detections.create_empty()


def write_report(files, decision, bag_name=None, class_names=("knife",), **options):
    options = {"model_id": "0123abcd", "decision_time": DECISION_TIME, "processing_seconds": 0.005} | options
    write_threat_report(Path("tdr/a.dcs"), Bag(bag_name, files, []), decision, class_names, **options)
    return pydicom.dcmread("tdr/a.dcs")


def iterate_tokens(dataset):
    """Yield the elements in the notation of TOOLKIT_REPORT, each with its value."""
    for element in dataset:
        if element.VR == "SQ":
            yield from (f"{element.tag:08X}:SQ", "[")
            for item in element.value:
                yield from iterate_tokens(item)
            yield "]"
        else:
            yield f"{element.tag:08X}:{element.VR}={element.value}".replace(" ", "")


def assert_matches_toolkit(report, threat_count):
    decision = "ALARM" if threat_count else "CLEAR"
    expected = TOOLKIT_REPORT.format(threats=TOOLKIT_THREAT * threat_count, decision=decision, count=threat_count)
    tokens = [*iterate_tokens(report.file_meta), *iterate_tokens(report)]
    for token, expected_token in zip(tokens, expected.split(), strict=True):
        assert (token if "=" in expected_token else token.partition("=")[0]) == expected_token


@pytest.mark.parametrize("decision", [Decision("alarm", [KNIFE]), Decision("clear", [EMPTY])])
def test_report_has_structure_and_values_of_toolkit(decision):
    report = write_report([write_dx("a.dcs", SOPInstanceUID="1.2.3.4")], decision)
    assert_matches_toolkit(report, len(decision.detections[0]))


@pytest.mark.parametrize("cause", [cause for group in get_args(Cause) for cause in get_args(group) or [group]])
def test_error_is_aborted_with_unknown_decision(cause):
    report = write_report(["missing.dcs"], Decision("error", [EMPTY], "message", cause))
    assert (report.AlarmDecision, report.AbortFlag) == ("UNKNOWN", "ABORT")
    assert report.AbortReason in ("INCOMPLETE_SCAN", "OVERSIZE_BAG", "NOT_REVIEWED")
    assert report.ThreatDetectionAlgorithmAndVersion[2:] == ["-model=0123abcd", f"-cause={cause}"]


def test_error_keeps_threats_and_bag_id_of_readable_view():
    files = [write_dx("a.dcs", PatientID="TRUNCATED"), write_dx("b.dcs", PatientID="A")]
    os.truncate("a.dcs", Path("a.dcs").read_bytes().index(b"CATED"))
    report = write_report(files, Decision("error", [EMPTY, KNIFE], "message", "unreadable"))
    assert (report.AlarmDecision, report.NumberOfAlarmObjects, report.PatientID) == ("UNKNOWN", 1, "A")


def test_report_copies_identity_and_refers_to_view_of_each_threat():
    identity = {"PatientID": "../Müller 1", "IssuerOfPatientID": "TSA", "TypeOfPatientID": "RFID", "OOIType": "CARGO"}
    identity |= {"StudyInstanceUID": "0896335393.05475", "StudyDate": "20240103"}
    instance_uids = ["01.1", "01.2"]
    files = [
        write_dx(f"{uid}.dcs", SOPInstanceUID=uid, SpecificCharacterSet="ISO_IR 100", **identity)
        for uid in instance_uids
    ]
    report = write_report(files, Decision("alarm", [KNIFE, KNIFE]), class_names=["刀"])
    with pydicom.config.disable_value_validation():
        assert {keyword: report[keyword].value for keyword in identity} == identity
        assert [item.ReferencedSOPInstanceUID for item in report.ReferencedStudySequence] == instance_uids
        for index, (threat, uid) in enumerate(zip(report.ThreatSequence, instance_uids, strict=True)):
            (reference,) = threat.PTORepresentationSequence[0].ReferencedInstanceSequence
            assert (reference.ReferencedSOPClassUID, reference.ReferencedSOPInstanceUID) == (DX_CLASS, uid)
            assert threat.PotentialThreatObjectID == index + 1
            assert threat.ATDAssessmentSequence[0].ThreatCategoryDescription == "刀"


@pytest.mark.parametrize(("stem", "expected_id"), [("17", "17"), ("a\tb\udcff", "a_b?"), ("é" * 100, "é" * 32)])
def test_report_of_png_bag_has_its_name_and_valid_uids(stem, expected_id):
    report = write_report([f"x/{stem}_OL.png", f"x/{stem}_SD.png"], Decision("alarm", [EMPTY, KNIFE]), f"x/{stem}")
    assert report.PatientID == expected_id
    assert all(element.value.is_valid for element in report.iterall() if element.VR == "UI")
    first_view, second_view = report.ReferencedStudySequence
    assert first_view != second_view
    assert report.ThreatSequence[0].PTORepresentationSequence[0].ReferencedInstanceSequence[0] == second_view


def test_report_is_function_of_its_inputs():
    alarm = Decision("alarm", [KNIFE])
    reports = [write_report(["a.png"], alarm)]
    content = Path("tdr/a.dcs").read_bytes()
    write_report(["a.png"], alarm)
    assert Path("tdr/a.dcs").read_bytes() == content
    reports += [
        write_report(["x/a.png"], alarm),
        write_report(["a.png"], Decision("clear", [EMPTY])),
        write_report(["a.png"], alarm, model_id="other"),
        write_report(["a.png"], alarm, decision_time=DECISION_TIME + timedelta(seconds=1)),
    ]
    assert len({report.SOPInstanceUID for report in reports}) == len(reports)


def test_is_threat_report_identifies_content():
    write_report([write_dx("a.dcs")], Decision("clear", [EMPTY]))
    assert is_threat_report("tdr/a.dcs")
    write_dx("image.dcs", SOPClassUID="1.2.840.10008.5.1.4.1.1.501.3")
    assert not any(map(is_threat_report, ["a.dcs", "image.dcs", "missing.dcs", "tdr"]))


def test_error_without_pydicom_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UserError, match=r"pip install .*\[dicos\]"):
        write_report(["a.png"], Decision("clear", [EMPTY]))
