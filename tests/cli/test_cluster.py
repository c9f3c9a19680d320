"""Submission to Slurm, whose programs are stand-ins."""

import os
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
from submitit.core.utils import DelayedSubmission

from tests.helpers import run_command, write_file

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins are shell scripts")

SBATCH_PROGRAM = """#!/bin/sh
job_id=$(ls scripts | wc -l)
cp "$1" scripts/$((job_id + 1))
echo "Submitted batch job $((job_id + 1))"
"""


@pytest.mark.filterwarnings("error:.*cpus_per_gpu")
def test_slurm_sweep_requests_the_gpus_of_each_job(monkeypatch):
    for name in ("sbatch", "srun"):
        write_file(f"bin/{name}", SBATCH_PROGRAM).chmod(0o755)
    Path("scripts").mkdir()
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
    jobs = []

    def record_job(job):
        overrides, _, job_number, *_ = DelayedSubmission.load(job.paths.submitted_pickle).args
        jobs.append((job_number, job.job_id, *overrides[-2:]))
        return [Mock()]

    options = ["cluster=slurm", "hydra.launcher.partition=gpu", "experiment=demo", "seed=0,1", "devices=2,4"]
    with patch("submitit.Job.results", record_job):
        run_command("train", "--multirun", *options)
    assert jobs == [
        (0, "1_0", "seed=0", "devices=2"),
        (1, "2_0", "seed=0", "devices=4"),
        (2, "1_1", "seed=1", "devices=2"),
        (3, "2_1", "seed=1", "devices=4"),
    ]
    for array_id, gpu_count in ((1, 2), (2, 4)):
        script = Path(f"scripts/{array_id}").read_text()
        flags = {line.removeprefix("#SBATCH --") for line in script.splitlines()}
        assert flags >= {f"gpus-per-task={gpu_count}", "ntasks-per-node=1", "nodes=1", "cpus-per-gpu=8"}
        assert flags >= {"partition=gpu", "time=240", "signal=USR2@300", "requeue"}
        assert "gpus-per-node" not in script
