from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from tests.analysis.report_runs import write_report, write_run
from xraydet.analysis.training_history import read_training_history


def test_history_omits_purged_steps_and_truncated_event():
    with SummaryWriter("run", purge_step=1) as writer:
        writer.add_image("image", np.random.default_rng(0).random((3, 32, 32)), 1)
        for step in range(1, 6):
            writer.add_scalar("loss", step, step)
    (first_path,) = Path("run").iterdir()
    first_path = first_path.rename("run/events.out.tfevents.0")
    with SummaryWriter("run", purge_step=3) as writer:
        writer.add_scalar("loss", 30, 3)
        writer.add_scalar("loss", 40, 4)
    (last_path,) = set(Path("run").iterdir()) - {first_path}
    last_path.write_bytes(last_path.read_bytes()[:-10])
    assert read_training_history(Path("run"), ["loss", "other"]) == {"loss": {1: 1, 2: 2, 3: 30}, "other": {}}


def test_training_curve_has_epochs_if_the_run_logged_them(monkeypatch):
    charts = {}

    def record_chart(path, **_):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"")
        limits = {"get_xlim.return_value": (0, 100), "get_ylim.return_value": (0, 100)}
        charts[path.stem] = Mock(**{"plot.return_value": [None]}, **limits)
        return nullcontext(charts[path.stem])

    monkeypatch.setattr("xraydet.analysis.report_figures.open_chart", record_chart)
    monkeypatch.setattr("xraydet.analysis.charts.open_chart", record_chart)
    with SummaryWriter(write_run("a", None, 50)) as writer:
        for epoch in (1, 2):
            writer.add_scalar("epoch", epoch, 30 * epoch)
            writer.add_scalar("val/map50", epoch / 4, 30 * epoch)
    write_report(plots=True)
    np.testing.assert_allclose(charts["training_map50"].plot.call_args.args, [[1, 2], [25, 50]])
    np.testing.assert_allclose(charts["pr_curves"].plot.call_args.args[1], 1)  # The run finds its only annotation.
    assert "training_loss" not in charts
