"""The output directory of a run: the names of its files, and the lock that keeps other runs out."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from xraydet.errors import FileError, UserError
from xraydet.files import StrPath, read_yaml, write_text, write_yaml

CONFIG_FILE = "config.yaml"
ERROR_FILE = "error.txt"
LOG_FILE = "log.txt"
LOCK_FILE = ".lock"
SPLIT_DIRECTORY = "split"
CALIBRATION_REPORT = "calibration.json"
CALIBRATION_PICTURE = "threshold_bags.png"
SUMMARY_FILE = "summary.json"
RECORD_FILE = "record.json"
REPORT_DIRECTORY = "tdr"
SUSPECT_LABELS_FILE = "suspect_labels.csv"
RESULT_NAMES = (
    *(CONFIG_FILE, "last.pt", "best.pt", SPLIT_DIRECTORY),
    *("metrics.json", "predictions.json", "predictions.jsonl", "images", RECORD_FILE, REPORT_DIRECTORY),
    *("audit.json", "profile.json", "report.md", "report.html", "coco_results.json"),
    *(f"{stem}.{suffix}" for stem in ("model", "calibrated") for suffix in ("onnx", "xml", "bin", "engine")),
    *("calibrated.pt", CALIBRATION_REPORT, CALIBRATION_PICTURE, SUMMARY_FILE, SUSPECT_LABELS_FILE),
)
"""The files and directories that a new run must not overwrite."""
PLOT_NAMES = (
    *("pr_curve", "f1_curve", "ap_per_class", "confusion_matrix", "roc", "detections", "worst_misses"),
    *("worst_false_alarms", "classes", "box_sizes", "scores", "samples_train", "samples_val", "samples_test"),
    *("near_duplicates", "suspect_wrong_class", "suspect_missing_box", "suspect_loose_box", "suspect_spurious_box"),
    *("errors", "pr_curves", "accuracy_flops", "accuracy_latency", "training_map50", "training_loss"),
    *(f"subsets/{name}" for name in ("small", "overlap", "clutter", "class_counts")),
)


def read_stored_config(directory: StrPath) -> dict[str, Any]:
    """Return the config that a command wrote into `directory`, or an empty one if it is not an output directory."""
    try:
        config = read_yaml(os.path.join(directory, CONFIG_FILE))
    except FileError:
        return {}
    return config if isinstance(config, dict) and {"output_dir", "plugins"} <= config.keys() else {}


def holds_predict_journal(directory: Path) -> bool:
    """Return whether a `predict` that keeps a journal has started in `directory`. Those of format 1 kept none."""
    return "watch" in read_stored_config(directory)


def list_output_patterns(directory: str) -> list[str]:
    """Return fnmatch patterns for what a command wrote into `directory`, or none if it is not an output directory.

    The user may keep scans there too, so the patterns match only names that the commands use.
    """
    config = read_stored_config(directory)
    if not config:
        return []
    evaluation_patterns = [f"{name}.{suffix}" for name in PLOT_NAMES for suffix in ("png", "pdf")]
    evaluation_patterns += ["matches.npz", "*.tex"]
    patterns = [*RESULT_NAMES, LOG_FILE, LOCK_FILE, ERROR_FILE, "events.out.tfevents.*", ".*.part"]
    patterns.append(f"{REPORT_DIRECTORY}/*")
    patterns += evaluation_patterns
    patterns += [f"test/{pattern}" for pattern in evaluation_patterns]
    writes_images = config.get("draw") or "method" in config  # predict or explain
    return [*patterns, "images/*"] if writes_images else patterns


@contextmanager
def lock_run_directory(
    directory: Path,
    config: dict[str, Any],
    *,
    is_resuming: bool,
    keep_failed_run: bool,
    format_error: Callable[[Exception], str],
) -> Iterator[None]:
    """Create and lock `directory` for one run, and record a failure of the run in `error.txt`.

    Args:
        directory: The output directory.
        config: The content of `config.yaml`, which is written unless `is_resuming`.
        is_resuming: Whether the directory may already contain results.
        keep_failed_run: Keep a run that fails before it writes a result. By default its files are removed. Either way
            it does not block a corrected command.
        format_error: Returns the content of `error.txt`.

    Raises:
        UserError: If another process holds the lock, or the run would overwrite results.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(
            f"Another process is running in {directory}. Wait for it, or choose another output_dir."
        ) from None
    try:
        initial_names = set(os.listdir(directory)) - {CONFIG_FILE}
        if not is_resuming:
            _require_no_results(directory, is_training="solver" in config)
            write_yaml(directory / CONFIG_FILE, config)
        (directory / ERROR_FILE).unlink(missing_ok=True)
        try:
            yield
        except Exception as error:
            created_names = set(os.listdir(directory)) - initial_names
            with suppress(OSError, UserError):  # A full disk must not hide the original error.
                if not is_resuming and not keep_failed_run and created_names <= {CONFIG_FILE, LOG_FILE}:
                    for name in created_names:
                        (directory / name).unlink()
                else:
                    write_text(directory / ERROR_FILE, format_error(error))
            raise
    finally:
        lock.release()
        if set(os.listdir(directory)) <= {LOCK_FILE}:
            (directory / LOCK_FILE).unlink(missing_ok=True)
            with suppress(OSError):
                directory.rmdir()


def _require_no_results(directory: Path, *, is_training: bool) -> None:
    result_names = [name for name in RESULT_NAMES if (directory / name).exists()]
    # A calibration that was refused has already written its report and picture.
    replaceable_names = {LOCK_FILE, LOG_FILE, CALIBRATION_REPORT, CALIBRATION_PICTURE}
    is_failed_run = set(os.listdir(directory)) - replaceable_names == {CONFIG_FILE, ERROR_FILE}
    if not result_names or is_failed_run:
        return
    is_resumable = is_training and "last.pt" in result_names
    alternative = f", or continue with resume={shlex.quote(str(directory))}" if is_resumable else "."
    raise UserError(
        f"{directory} already holds a run, or files that a run would overwrite ({result_names[0]}). "
        f"Choose another output_dir{alternative}"
    )
