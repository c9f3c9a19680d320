"""The steps from a bag to its entries in the journal, which `predict` takes with and without `watch`."""

import logging
import os
import time
from collections.abc import Generator, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from xraydet.checkpoint import Calibration
from xraydet.config.schema import PredictConfig
from xraydet.data.images import write_image
from xraydet.data.views import Bag
from xraydet.drawing import draw_detections
from xraydet.engine.run_directory import REPORT_DIRECTORY
from xraydet.errors import FileError
from xraydet.evaluation.decision import Decision
from xraydet.evaluation.predictions import build_bag_entries
from xraydet.evaluation.threat_report import write_threat_report
from xraydet.files import format_portable_name
from xraydet.inference.calibration import void_calibration
from xraydet.inference.predictor import Predictor
from xraydet.inference.runner import BagPrediction, run_inference_on_bags
from xraydet.lane.file_identity import ScanIdentity
from xraydet.lane.journal import Entry, Journal, encode_file_state
from xraydet.workflows.job import Job
from xraydet.workflows.sources import Sources

log = logging.getLogger(__name__)


class BagScreener:
    """Screens the bags of one output directory.

    Args:
        job: The run of `predict`.
        sources: Gives the files their names.
        predictor: The model.
        calibration: Its calibration, if it has one.
        model_sha256: The hash of its file.
        journal: The verdicts so far.
    """

    def __init__(
        self,
        job: Job[PredictConfig],
        sources: Sources,
        predictor: Predictor,
        calibration: Calibration | None,
        model_sha256: str,
        journal: Journal,
    ) -> None:
        self.job = job
        self.sources = sources
        self.predictor = predictor
        self.calibration = calibration
        self.model_sha256 = model_sha256
        self.journal = journal
        self.check_view_count(journal.max_view_count)

    def is_decided(self, path: str) -> bool:
        """Return whether the journal has a verdict for the present content of the scan at `path`."""
        return self.journal.is_decided(self.sources.get_relative_name(path), path)

    def check_view_count(self, view_count: int) -> None:
        """Void the calibration if a bag has more views than the calibration bags had."""
        is_voided = "views" in self.predictor.calibration_voided_by
        if self.calibration and view_count > self.calibration.views and not is_voided:
            void_calibration(self.predictor, "views")

    def predict_bags(self, bags: Iterable[Bag]) -> Generator[BagPrediction]:
        """Yield a prediction for each of `bags`, in order. Nothing is written."""
        keep_image = (lambda _, image: image) if self.job.config.draw else None
        return run_inference_on_bags(self.predictor, bags, min(self.predictor.thresholds), keep_image)

    def write_bag_outputs(
        self, bag_prediction: BagPrediction, identities: Sequence[ScanIdentity], start_time: float
    ) -> list[Entry]:
        """Write the bag's pictures and report, and return the entries with which the caller then commits it.

        An interruption before the commit therefore loses nothing: the next run writes the same files again.

        Args:
            bag_prediction: A result of `predict_bags`.
            identities: The content of each of the bag's files.
            start_time: The start of the latency, by `time.monotonic()`.
        """
        bag, image_predictions, decision = bag_prediction
        predictor = self.predictor
        if decision.error:
            log.error("%s", decision.error)
        decision = decision._replace(
            detections=[detections.filter_by_score(predictor.thresholds) for detections in decision.detections]
        )
        names = [self.sources.get_relative_name(file) for file in bag.files]
        entries = build_bag_entries(
            bag.name and self.sources.get_relative_name(bag.name), names, decision, predictor.classes
        )
        for index, (entry, identity) in enumerate(zip(entries, identities, strict=True)):
            version = self.journal.get_version(entry["file"]) + 1
            if version > 1:
                entry["version"] = version
            if len(entries) > 1:
                entry["view_count"] = len(entries)
            if predictor.calibration_voided_by:
                entry["calibration_voided_by"] = predictor.calibration_voided_by
            if (image := image_predictions[index].callback_result) is not None:
                picture = draw_detections(image, decision.detections[index], predictor.classes)
                try:
                    write_image(self.sources.get_picture_path(bag.files[index], version), picture)
                except FileError as error:
                    log.error("%s", error)
                    entry["picture_error"] = str(error)
            entry |= {"sha256": identity.sha256, "file_state": encode_file_state(identity.state)}

        decision_time = datetime.now(UTC)
        shared_values: dict[str, Any] = {"model_sha256": self.model_sha256}
        if self.job.config.tdr:
            shared_values["report"] = self._write_report(bag, decision, entries, decision_time, start_time)
        shared_values["time"] = decision_time.isoformat(timespec="milliseconds")
        shared_values["latency_ms"] = round(1000 * (time.monotonic() - start_time), 1)
        return [entry | shared_values for entry in entries]

    def _write_report(
        self, bag: Bag, decision: Decision, entries: Sequence[Entry], decision_time: datetime, start_time: float
    ) -> str:
        """Write the bag's threat detection report, and return its path in the output directory.

        The name depends only on the scans, so a run that repeats an interrupted bag replaces its report.
        """
        scans = [(entry["file"], entry["sha256"], entry.get("version")) for entry in entries]
        stem = Path(bag.name).name if bag.name else Path(bag.files[0]).stem
        name = f"{REPORT_DIRECTORY}/{format_portable_name(os.fsencode(stem), ascii(scans).encode())}.dcs"
        write_threat_report(
            self.job.output_directory / name,
            bag,
            decision,
            self.predictor.classes,
            model_id=self.model_sha256,
            decision_time=decision_time,
            processing_seconds=time.monotonic() - start_time,
        )
        return name
