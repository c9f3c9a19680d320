"""The results of one row of a report, and the replicates over which its scores are averaged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import Any, Self

from xraydet.analysis.folds import Evaluation
from xraydet.analysis.model_names import ModelName, Options
from xraydet.analysis.runs import Run
from xraydet.analysis.tables import Mean

PERCENT = 100


@dataclass(frozen=True)
class VariantResults:
    """The results of one variant on one split.

    Attributes:
        label: The name of its row.
        evaluations: One for each seed, or for each seed of each fold. Empty if no run finished.
        failed_runs: The runs that failed or are unfinished.
        model_name: As in `Variant`. Likewise `label_options`.
        profiles: The content of each `profile.json` of its network. All rows of a report have one runtime.
    """

    label: str
    evaluations: Sequence[Evaluation]
    failed_runs: Sequence[Run] = ()
    model_name: ModelName | None = None
    label_options: Options = field(default_factory=dict)
    profiles: Sequence[dict[str, Any]] = ()

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The content of each `metrics.json`."""
        return [evaluation.metrics for evaluation in self.evaluations]

    @property
    def fold_count(self) -> int | None:
        """`data.folds`, or None unless all runs have the same value."""
        fold_counts = {evaluation.fold.fold_count if evaluation.fold else None for evaluation in self.evaluations}
        return fold_counts.pop() if len(fold_counts) == 1 else None

    @property
    def is_cross_validated(self) -> bool:
        """Whether the variant has results on several folds."""
        return len(self.split_by_fold()) > 1

    def split_by_fold(self) -> dict[int, Self]:
        """Return the results of each fold that has any, by ascending index. It is empty without `fold_count`."""
        evaluations_by_fold: dict[int, list[Evaluation]] = {}
        for evaluation in self.evaluations if self.fold_count else ():
            assert evaluation.fold
            evaluations_by_fold.setdefault(evaluation.fold.fold_index, []).append(evaluation)
        return {index: replace(self, evaluations=evaluations_by_fold[index]) for index in sorted(evaluations_by_fold)}

    def group_replicates(self) -> list[Sequence[Evaluation]]:
        """Return the runs of each replicate: the seeds of each fold if there are several folds, and else each run."""
        if self.is_cross_validated:
            return [fold.evaluations for fold in self.split_by_fold().values()]
        return [[evaluation] for evaluation in self.evaluations]

    def collect_replicate_scores(self, get_score: Callable[[dict[str, Any]], float | None]) -> list[float]:
        """Return each replicate's mean of `get_score(metrics)`, without the scores that are None."""
        replicate_scores = (
            [score for evaluation in replicate if (score := get_score(evaluation.metrics)) is not None]
            for replicate in self.group_replicates()
        )
        return [fmean(scores) for scores in replicate_scores if scores]

    def average_score(self, get_score: Callable[[dict[str, Any]], float | None]) -> Mean | None:
        """Return the mean of the replicates' scores in percent, or None if no run has the score."""
        return _compute_mean([PERCENT * score for score in self.collect_replicate_scores(get_score)])

    def get_cost(self, key: str) -> Mean | None:
        """Return `params_fused` in millions, `gflops` or `latency_ms`: that of the first run, or else of `profiles`."""
        records = [metrics for metrics in self.metrics if metrics.get(key) is not None][:1] or self.profiles
        mean = average_measurements(records, key)
        return Mean(mean.value) if mean else None

    def select_subset(self, name: str) -> Self:
        """Return the runs that have the subset `name`, with its scores and counts in place of the whole split's."""
        evaluations = [
            evaluation._replace(metrics=evaluation.metrics | subset)
            for evaluation in self.evaluations
            if (subset := evaluation.metrics["subsets"].get(name))
        ]
        return replace(self, evaluations=evaluations)


def average_measurements(records: Sequence[dict[str, Any]], key: str) -> Mean | None:
    """Return the mean of `key` over the `records` that have it, with parameters in millions."""
    scale = 1e-6 if key == "params_fused" else 1
    return _compute_mean([scale * record[key] for record in records if record.get(key) is not None])


def _compute_mean(values: Sequence[float]) -> Mean | None:
    return Mean(fmean(values), stdev(values) if len(values) > 1 else None) if values else None
