"""The `profile` command: measure the size, latency and memory of a model."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from xraydet.acceleration.runtime import Runtime
from xraydet.analysis.efficiency import measure_efficiency
from xraydet.analysis.runs import PROFILE_FILE
from xraydet.checkpoint import Checkpoint
from xraydet.config.base import validate_config
from xraydet.config.data import DataConfig
from xraydet.config.schema import ProfileConfig
from xraydet.data import DATASETS, DatasetIndex
from xraydet.files import write_json
from xraydet.modeling import build_detector
from xraydet.version import get_code_version
from xraydet.workflows.job import Job

DEFAULT_NUM_CLASSES = 5  # as in the papers' tables
LATENCY_TIME_LIMIT_SECONDS = 3.0
"""Unless `repeats` is given. On a CPU, the default number of runs would take a large model a minute."""

log = logging.getLogger(__name__)


def profile_model(job: Job[ProfileConfig]) -> dict[str, Any]:
    """Profile the model of `checkpoint`, or else that of the config, and return the content of `profile.json`."""
    config = job.config
    runtime = Runtime.from_options(config.device, config.inference_precision, config.cuda_graphs)
    name = config.name
    image_size = config.image_size
    with torch.random.fork_rng(devices=[]):  # weight initialization draws from the global CPU RNG
        if config.checkpoint:
            checkpoint = Checkpoint.load(config.checkpoint)
            model = checkpoint.build_model()
            num_classes = len(checkpoint.classes)
            name = name or checkpoint.settings.get("name")
            if "image_size" not in job.override_keys:
                image_size = checkpoint.preprocess.size
        else:
            num_classes = config.classes or _infer_num_classes(config.data)
            model = build_detector(config.model, num_classes, pad_value=config.pad, image_size=image_size)

    time_limit = math.inf if "repeats" in job.override_keys else LATENCY_TIME_LIMIT_SECONDS
    profile = measure_efficiency(model, image_size, runtime, config.repeats, config.compile is True, time_limit)
    profile["code_version"] = get_code_version()
    profile["settings"] = {
        "name": name,
        "model": model.spec.to_dict(),
        "image_size": list(image_size),
        "classes": num_classes,
    }
    write_json(job.output_directory / PROFILE_FILE, profile)

    height, width = image_size
    log.info("For %d classes at %d x %d:\n%s", num_classes, width, height, _format_stage_table(profile))
    log.info("%(latency_ms).2f ms, %(fps).1f FPS and %(peak_memory_mb).0f MB on %(runtime)s", profile)
    return profile


def _infer_num_classes(data_config: dict[str, Any]) -> int:
    """Return the class count that the dataset declares, or else that of its files, or else DEFAULT_NUM_CLASSES."""
    declared_count = DATASETS.metadata.get(data_config["name"], {}).get("classes")
    if declared_count and not data_config.get("class_map"):
        return declared_count
    if data_config["name"] and data_config["root"] and Path(data_config["root"]).expanduser().exists():
        return len(DatasetIndex(validate_config(DataConfig, data_config, prefix="data.")).class_names)
    return declared_count or DEFAULT_NUM_CLASSES


def _format_stage_table(profile: dict[str, Any]) -> str:
    headers = ["", "Parameters", "fused", "GFLOPs", "fused"]
    keys = ("params", "params_fused", "gflops_unfused", "gflops")
    counts_by_stage = profile["stages"] | {"total": profile}
    rows = [[stage, *(counts[key] for key in keys)] for stage, counts in counts_by_stage.items()]
    return tabulate(rows, headers, intfmt=",", floatfmt=".2f")
