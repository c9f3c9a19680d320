"""The difference of each variant from the baseline, with the interval that suits how their runs were designed."""

from dataclasses import replace
from operator import itemgetter
from pathlib import Path

import numpy as np

from xraydet.analysis.folds import Evaluation
from xraydet.analysis.intervals import (
    Difference,
    MetricSamples,
    bootstrap_mean_ap,
    estimate_difference,
    estimate_fold_difference,
)
from xraydet.analysis.results import MATCHES_FILE
from xraydet.analysis.variant_results import PERCENT, VariantResults
from xraydet.evaluation.matching import Matches
from xraydet.progress import track_progress


def select_common_folds(first: VariantResults, second: VariantResults) -> tuple[VariantResults, VariantResults]:
    """Return both variants with only the folds that both have, or unchanged unless they have the same `data.folds`."""
    if not first.fold_count or first.fold_count != second.fold_count:
        return first, second
    common_indices = first.split_by_fold().keys() & second.split_by_fold().keys()

    def select_folds(variant: VariantResults) -> VariantResults:
        evaluations = [run for run in variant.evaluations if run.fold and run.fold.fold_index in common_indices]
        return replace(variant, evaluations=evaluations)

    return select_folds(first), select_folds(second)


class VariantComparer:
    """Estimates differences from a baseline, in percentage points. Each run is resampled once, and only if needed.

    Args:
        baseline: A variant with at least one finished run.
        resample_count: The number of bootstrap resamples.
    """

    def __init__(self, baseline: VariantResults, resample_count: int) -> None:
        self.baseline = baseline
        self._resample_count = resample_count
        self._resampled_by_directory: dict[Path, dict[str, np.ndarray]] = {}

    def estimate_difference(self, variant: VariantResults, key: str) -> Difference | None:
        """Return the difference of `variant` in the mAP `key`, on the folds that it shares with the baseline.

        Runs on one split are compared by resampling its images, and runs on the val splits of several folds by their
        paired differences. The result is None without a common fold, and on the folds' train splits, which overlap.
        """
        variant, baseline = select_common_folds(_select_scored(variant, key), _select_scored(self.baseline, key))
        if not variant.evaluations or not baseline.evaluations:
            return None
        if len({evaluation.fingerprint for evaluation in (*variant.evaluations, *baseline.evaluations)}) == 1:
            return estimate_difference(self._collect_samples(variant, key), self._collect_samples(baseline, key))
        if variant.metrics[0]["split"] != "val":
            return None
        assert variant.fold_count
        variant_scores = variant.collect_replicate_scores(itemgetter(key))
        baseline_scores = baseline.collect_replicate_scores(itemgetter(key))
        return estimate_fold_difference(PERCENT * np.subtract(variant_scores, baseline_scores), variant.fold_count)

    def _collect_samples(self, variant: VariantResults, key: str) -> MetricSamples:
        replicates = variant.group_replicates()
        resampled = [
            np.mean([self._bootstrap_run(evaluation)[key] for evaluation in replicate], axis=0)
            for replicate in track_progress(replicates, f"Resampling {variant.label}", len(replicates))
        ]
        observed = variant.collect_replicate_scores(itemgetter(key))
        return MetricSamples(PERCENT * np.array(observed), PERCENT * np.array(resampled))

    def _bootstrap_run(self, evaluation: Evaluation) -> dict[str, np.ndarray]:
        directory = evaluation.directory
        if directory not in self._resampled_by_directory:
            matches = Matches.load(directory / MATCHES_FILE)
            protocol = evaluation.metrics["protocol"]
            self._resampled_by_directory[directory] = bootstrap_mean_ap(matches, protocol, self._resample_count)
        return self._resampled_by_directory[directory]


def _select_scored(variant: VariantResults, key: str) -> VariantResults:
    """Drop the runs on a split without annotations, whose mAP is None."""
    return replace(variant, evaluations=[run for run in variant.evaluations if run.metrics[key] is not None])
