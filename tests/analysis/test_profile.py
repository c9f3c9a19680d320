import math
import os
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import MODEL_OVERRIDES, build_seeded_model, load_json, load_train_config
from xraydet.analysis.efficiency import measure_median_seconds
from xraydet.config.schema import ProfileConfig
from xraydet.evaluation.complexity import count_gflops, count_parameters
from xraydet.workflows import profile
from xraydet.workflows.job import Job


class ModelWithContainers(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Conv2d(3, 4, 1, bias=False)
        self.attention = nn.ModuleDict({"backbone": nn.ModuleList([nn.Conv2d(4, 4, 1, bias=False)])})
        self.empty = nn.ModuleDict()

    def forward(self, images):
        return self.attention["backbone"][0](self.backbone(images / 255))


def test_complexity_includes_children_of_containers():
    model = ModelWithContainers()
    parameter_counts = {"backbone": 12, "attention": 16, "total": 28}
    assert count_parameters(model) == parameter_counts
    expected_gflops = {stage: 2 * 10 * 10 * count / 1e9 for stage, count in parameter_counts.items()}
    assert count_gflops(model, (10, 10)) == pytest.approx(expected_gflops)


def test_count_gflops_equals_flop_counter_mode(family):
    model = build_seeded_model(*MODEL_OVERRIDES[family]).eval()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, 64, 96, dtype=torch.uint8))
    with torch.inference_mode():
        gflops = count_gflops(model, (64, 96))
    assert gflops.pop("total") == counter.get_total_flops() / 1e9
    assert gflops == {name: sum(counter.get_flop_counts()[f"Detector.{name}"].values()) / 1e9 for name in gflops}


@pytest.mark.parametrize(
    ("time_limit", "expected_call_count", "expected_median"), [(math.inf, 14, 10), (20, 6, 4), (0.5, 4, 3)]
)
def test_measure_median_seconds_stops_at_time_limit(monkeypatch, time_limit, expected_call_count, expected_median):
    durations = []  # the nth call takes n seconds
    monkeypatch.setattr(time, "perf_counter", lambda: sum(durations))
    assert measure_median_seconds(lambda: durations.append(len(durations) + 1), 9, time_limit) == expected_median
    assert len(durations) == expected_call_count


def test_profile_returns_its_json_and_preserves_rng_and_environment():
    train_config = load_train_config(*MODEL_OVERRIDES["yolo"], "data=synthetic", "image_size=64", "device=cpu")
    config = ProfileConfig(**train_config.to_dict(), checkpoint=None, classes=2, repeats=1)
    rng_state = torch.get_rng_state()
    kineto_log_level = os.environ.get("KINETO_LOG_LEVEL")
    assert profile.profile_model(Job(config, Path("out"), frozenset(), 0)) == load_json("out/profile.json")
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert os.environ.get("KINETO_LOG_LEVEL") == kineto_log_level
