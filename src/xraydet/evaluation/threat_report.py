"""A bag's verdict as a DICOS threat detection report (TDR), with the structure that the Stratovan toolkit writes."""

import io
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xraydet.data.dicos.bags import get_bag_id
from xraydet.data.dicos.parser import (
    EXPLICIT_SYNTAX,
    THREAT_REPORT_CLASS,
    DicosHeader,
    read_dicos_header,
    require_pydicom,
)
from xraydet.data.views import Bag
from xraydet.evaluation.decision import Decision
from xraydet.files import open_atomic
from xraydet.version import get_code_version

if TYPE_CHECKING:
    from pydicom import Dataset

DICOS_VERSION = "V03"
SECONDARY_CAPTURE_CLASS = "1.2.840.10008.5.1.4.1.1.7"
MAX_LONG_STRING_BYTES = 64
ALARM_DECISIONS = {"alarm": "ALARM", "clear": "CLEAR", "error": "UNKNOWN"}
ABORT_REASONS = {"missing_view": "INCOMPLETE_SCAN", "truncated_content": "INCOMPLETE_SCAN", "too_large": "OVERSIZE_BAG"}

# pydicom's data dictionary has no keywords for these tags of DICOS V03.
FILE_META_VERSION_TAG = 0x00020004
THREAT_START_TIME_TAG = 0x40101080
THREAT_END_TIME_TAG = 0x40101081
THREAT_PROCESSING_TIME_TAG = 0x40101082

COPIED_KEYWORDS = (
    *("IssuerOfPatientID", "TypeOfPatientID", "OOIType", "ScanType", "FrameOfReferenceUID"),
    *("StudyInstanceUID", "StudyID", "StudyDate", "StudyTime"),
)
"""The elements that identify the bag and its scan, apart from the bag ID. They are copied from a DICOS view."""

DEFAULT_VALUES: dict[str, Any] = {
    "SOPClassUID": THREAT_REPORT_CLASS,
    "Modality": "TDR",
    "Manufacturer": "xraydet",
    "InstitutionName": "unknown",
    "InstitutionAddress": "unknown",
    "StationName": "unknown",
    "InstitutionalDepartmentName": "",
    "ManufacturerModelName": "xraydet",
    "IssuerOfPatientID": "unknown",
    "TypeOfPatientID": "TEXT",
    "PatientSex": "U",
    "OtherPatientIDsSequence": [],
    "DeviceSerialNumber": "unknown",
    "StudyID": "unknown",
    "InstanceNumber": 1,
    "PositionReferenceIndicator": "",
    "TDRType": "MACHINE",
    "DICOSVersion": DICOS_VERSION,
    "OOIType": "BAGGAGE",
    "AcquisitionStatus": "SUCCESSFUL",
    "ScanType": "OPERATIONAL",
    "AlgorithmRoutingCodeSequence": [],
    "AdditionalScreeningPerformed": "NO",
}


def write_threat_report(
    path: Path,
    bag: Bag,
    decision: Decision,
    class_names: Sequence[str],
    *,
    model_id: str,
    decision_time: datetime,
    processing_seconds: float = 0.0,
) -> None:
    """Write the report of one bag atomically. Equal arguments and views give an identical file.

    Args:
        path: The output file. Missing parent directories are created.
        bag: Its DICOS files are read for their identifying elements. They may be missing or corrupt.
        decision: The verdict, with one entry in `detections` for each of `bag.files`. Each detection becomes a threat.
        class_names: The name of each label.
        model_id: Identifies the model. The first 57 bytes are stored.
        decision_time: Stored in UTC. A naive value is local time.
        processing_seconds: The time that the decision took.

    Raises:
        UserError: pydicom is not installed.
        FileError: The file cannot be written.
    """
    require_pydicom()
    from pydicom.dataset import FileMetaDataset

    decision_time = decision_time.astimezone(UTC)
    timestamp = f"{decision_time:%Y%m%d%H%M%S.%f%z}"
    headers = [header if header and header.is_complete else None for header in map(read_dicos_header, bag.files)]
    references = [_get_reference(file, header, timestamp) for file, header in zip(bag.files, headers, strict=True)]
    detections = [
        (reference, _sanitize_text(class_names[label]), score, box)
        for reference, view in zip(references, decision.detections, strict=True)
        for label, score, box in zip(view.labels.tolist(), view.scores.tolist(), view.boxes.tolist(), strict=True)
    ]
    version = _sanitize_text(get_code_version())
    values: dict[str, Any] = DEFAULT_VALUES | {
        "SoftwareVersions": version,
        "ThreatDetectionAlgorithmAndVersion": ["xraydet", version, _sanitize_text(f"-model={model_id}")],
        "AlarmDecision": ALARM_DECISIONS[decision.status],
        "AlarmDecisionTime": timestamp,
        "AbortFlag": "SUCCESS",
        "NumberOfTotalObjects": len(detections),
        "NumberOfAlarmObjects": len(detections),
        "TotalProcessingTime": 1000 * processing_seconds,
    }
    if decision.status == "error":
        values |= {"AbortFlag": "ABORT", "AbortReason": ABORT_REASONS.get(str(decision.cause), "NOT_REVIEWED")}
        values["ThreatDetectionAlgorithmAndVersion"].append(f"-cause={decision.cause}")
    for template in ("InstanceCreation{}", "Study{}", "Series{}", "Content{}", "{}OfLastCalibration"):
        values[template.format("Date")] = f"{decision_time:%Y%m%d}"
        values[template.format("Time")] = f"{decision_time:%H%M%S.%f}"
    identity = _get_bag_identity(bag, headers)
    content_key = ascii((values, identity, references, detections))
    for keyword in ("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID"):
        values[keyword] = _derive_uid(keyword + content_key)
    values |= identity
    if not repr((values, detections)).isascii():
        values["SpecificCharacterSet"] = "ISO_IR 192"  # UTF-8
    values["ReferencedStudySequence"] = list(map(_build_dataset, references))
    values["ThreatSequence"] = [
        _build_threat(threat_id, *detection, timestamp) for threat_id, detection in enumerate(detections, 1)
    ]

    report = _build_dataset(values)
    # The toolkit rejects a report without a positive scale as FD, whereas the dictionary has DS. Its reports have 10.
    report.add_new("ImageScaleRepresentation", "FD", 10.0)
    report.file_meta = FileMetaDataset(
        _build_dataset({"TransferSyntaxUID": EXPLICIT_SYNTAX, "ImplementationClassUID": _derive_uid("xraydet")})
    )
    report.file_meta.ImplementationVersionName = "xraydet"
    report.file_meta.add_new(FILE_META_VERSION_TAG, "CS", DICOS_VERSION)
    content = io.BytesIO()  # pydicom would replace the OSError of a failed write with one that has no `strerror`
    report.save_as(content, enforce_file_format=True)
    with open_atomic(path) as file:
        file.write(content.getvalue())


def _get_reference(file: str, header: DicosHeader | None, timestamp: str) -> dict[str, str]:
    """Return the elements that refer to a view. One without a UID gets a UID that is derived from its path."""
    sop_class = header.sop_class if header else ""
    instance_uid = header.get_code("SOPInstanceUID") if header else ""
    return {
        "ReferencedSOPClassUID": _sanitize_code(sop_class) or SECONDARY_CAPTURE_CLASS,
        "ReferencedSOPInstanceUID": _sanitize_code(instance_uid) or _derive_uid(ascii((file, timestamp))),
    }


def _get_bag_identity(bag: Bag, headers: Sequence[DicosHeader | None]) -> dict[str, str]:
    """Return the identifying elements of the first DICOS view. Without a bag ID, the bag's name serves as one."""
    from pydicom.charset import convert_encodings, decode_bytes

    identity = {"PatientID": _sanitize_text(os.path.basename(bag.name or bag.files[0]))}
    if header := next(filter(None, headers), None):
        encodings = convert_encodings(header.get_code("SpecificCharacterSet").split("\\"))
        for keyword in ("PatientID", *COPIED_KEYWORDS) if get_bag_id(header) else COPIED_KEYWORDS:
            if keyword in ("PatientID", "IssuerOfPatientID", "StudyID"):
                value = _sanitize_text(decode_bytes(header.get_bytes(keyword), encodings, set()))
            else:
                value = _sanitize_code(header.get_code(keyword))
            if value:
                identity[keyword] = value
    return identity


def _build_threat(
    threat_id: int, reference: Mapping[str, str], class_name: str, score: float, box: Sequence[float], timestamp: str
) -> "Dataset":
    """Return an item of the threat sequence. The xyxy `box` becomes a region that is one voxel deep."""
    x1, y1, x2, y2 = box
    region = {"ThreatROIBase": [x1, y1, 0.0], "ThreatROIExtents": [x2 - x1, y2 - y1, 1.0], "ThreatROIBitmap": None}
    representation = {
        "ReferencedInstanceSequence": [_build_dataset(reference)],
        "ThreatROIVoxelSequence": [_build_dataset(region)],
    }
    assessment = {
        "ThreatCategory": "PI",  # prohibited item
        "ThreatCategoryDescription": class_name,
        "ATDAbilityAssessment": "NO_INTERFERENCE",
        "ATDAssessmentFlag": "THREAT",
        "ATDAssessmentProbability": score,
    }
    threat = _build_dataset(
        {
            "PotentialThreatObjectID": threat_id,
            "PTORepresentationSequence": [_build_dataset(representation)],
            "ATDAssessmentSequence": [_build_dataset(assessment)],
        }
    )
    threat.add_new(THREAT_START_TIME_TAG, "DT", timestamp)
    threat.add_new(THREAT_END_TIME_TAG, "DT", timestamp)
    threat.add_new(THREAT_PROCESSING_TIME_TAG, "FL", 0.0)
    return threat


def _build_dataset(values: Mapping[str, Any]) -> "Dataset":
    """Return a dataset of `values` by keyword. They are not validated, since a view's malformed UID must be kept."""
    from pydicom import DataElement, Dataset
    from pydicom.config import IGNORE
    from pydicom.datadict import dictionary_VR

    dataset = Dataset()
    for keyword, value in values.items():
        dataset.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=IGNORE))
    return dataset


def _derive_uid(key: str) -> str:
    """Return a UID below 2.25, the root for UUIDs, which needs no registration."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, key).int}"


def _sanitize_text(text: str) -> str:
    """Fit `text` into one LO value, which has no control characters and no backslash."""
    content = re.sub(r"[\x00-\x1f\x7f\\]", "_", text).encode(errors="replace")
    return content[:MAX_LONG_STRING_BYTES].decode(errors="ignore")


def _sanitize_code(code: str) -> str:
    """Return `code` if it has the characters of a UID, a date, a time or a code string, and otherwise ""."""
    return code if re.fullmatch(r"[\w. ]{1,64}", code, re.ASCII) else ""
