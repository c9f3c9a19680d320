"""Adapting Hydra's submitit launcher, which requests the resources of the unswept config for all jobs."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from omegaconf import OmegaConf

EXECUTOR_ARGUMENTS = ("_target_", "submitit_folder", "max_num_timeout")
"""The launcher's keys that are fixed when its executor is created."""


def request_resources_per_job() -> AbstractContextManager[Any]:
    """Within the context, the launcher resolves its options, such as `gpus_per_task: ${devices}`, for each job.

    Hydra accepts launcher classes only from its own plugin namespace, so this replaces the launcher's call to submitit.
    """
    if not find_spec("submitit"):
        return nullcontext()
    return patch("submitit.AutoExecutor.map_array", _submit_job_arrays)


def _submit_job_arrays(executor: Any, launcher: Any, *job_columns: Sequence[Any]) -> list[Any]:
    """Submit one job array for each set of resources, and return the jobs in their original order.

    Args:
        executor: The launcher's `submitit.AutoExecutor`.
        launcher: Hydra's launcher, which is also the function that each job calls.
        job_columns: For each parameter of that function, its values in all jobs. The first is the job's overrides.
    """
    from submitit import Executor

    job_resources = [_resolve_resources(launcher, overrides) for overrides in job_columns[0]]
    indices_by_resources = defaultdict(list)
    for index, resources in enumerate(job_resources):
        indices_by_resources[repr(resources)].append(index)
    jobs: dict[int, Any] = {}
    for indices in indices_by_resources.values():
        # With the executor's prefix, submitit accepts both its own options and those that all executors share.
        resources = job_resources[indices[0]]
        executor.update_parameters(**{f"{executor.cluster}_{key}": value for key, value in resources.items()})
        columns = ([column[index] for index in indices] for column in job_columns)
        jobs.update(zip(indices, Executor.map_array(executor, launcher, *columns), strict=True))
    return [jobs[index] for index in sorted(jobs)]


def _resolve_resources(launcher: Any, overrides: list[str]) -> dict[str, Any]:
    job_config = launcher.hydra_context.config_loader.load_sweep_config(launcher.config, overrides)
    options: Any = OmegaConf.to_container(job_config.hydra.launcher, resolve=True)
    return {key: value for key, value in options.items() if key not in EXECUTOR_ARGUMENTS}
