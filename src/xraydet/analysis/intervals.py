"""Confidence intervals for the difference in mAP between two variants, over images and seeds, or over folds."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from xraydet.evaluation.average_precision import compute_average_precision
from xraydet.evaluation.matching import Matches

MAX_WEIGHTS_PER_CHUNK = 4_000_000  # resamples times images; limits memory


class MetricSamples(NamedTuple):
    """One metric for each run of a variant.

    Attributes:
        observed: [runs], on the split itself.
        resampled: [runs, resamples], on its bootstrap resamples.
    """

    observed: np.ndarray
    resampled: np.ndarray


class Difference(NamedTuple):
    """A difference of two means, with its 95% confidence interval. The field names are part of the CSV headers.

    Attributes:
        value: The mean of the variant minus that of the baseline.
        low: The lower bound.
        high: The upper bound.
        covers_seeds: Whether both sides have several seeds. If not, the interval is too narrow.
    """

    value: float
    low: float
    high: float
    covers_seeds: bool


def bootstrap_mean_ap(matches: Matches, protocol: str, resample_count: int) -> dict[str, np.ndarray]:
    """Compute `map50` and `map50_95`, [resample_count] each, on images drawn with replacement.

    The seed is fixed, so the resamples of all runs on one split are paired.
    """
    rng = np.random.default_rng(0)
    image_count = len(matches.counts)
    chunk_size = max(1, MAX_WEIGHTS_PER_CHUNK // image_count)
    chunks = []
    for start in range(0, resample_count, chunk_size):
        resamples = rng.integers(image_count, size=(min(chunk_size, resample_count - start), image_count))
        image_weights = np.stack([np.bincount(indices, minlength=image_count) for indices in resamples])
        average_precision = compute_average_precision(matches, image_weights, protocol)
        chunks.append(np.ma.masked_invalid(average_precision).mean(1).filled(np.nan))
    mean_ap = np.concatenate(chunks)  # [resample_count, IoU thresholds]
    return {"map50": mean_ap[:, 0], "map50_95": mean_ap.mean(1)}


def estimate_difference(variant: MetricSamples, baseline: MetricSamples) -> Difference:
    """Estimate the difference of two means over seeds, with a 95% confidence interval.

    The variance is that of the paired resamples plus that of each side's mean over seeds. The latter is estimated from
    few seeds, so the interval uses Student's t with Welch's degrees of freedom. A side with one seed contributes none.
    """
    image_variance = np.nanvar(variant.resampled.mean(0) - baseline.resampled.mean(0), ddof=1)
    multi_seed_values = [side.observed for side in (variant, baseline) if len(side.observed) > 1]
    seed_variances = np.array([values.var(ddof=1) / len(values) for values in multi_seed_values])
    variance = image_variance + seed_variances.sum()

    welch_denominator = (seed_variances**2 / [len(values) - 1 for values in multi_seed_values]).sum()
    degrees_of_freedom = variance**2 / welch_denominator if welch_denominator else np.inf
    margin = stats.t.ppf(0.975, degrees_of_freedom) * np.sqrt(variance)
    value = variant.observed.mean() - baseline.observed.mean()
    return Difference(float(value), float(value - margin), float(value + margin), len(multi_seed_values) == 2)


def estimate_fold_difference(differences: np.ndarray, fold_count: int) -> Difference:
    """Estimate the mean difference over the folds of a cross-validation, with a 95% confidence interval.

    The folds share most of their training images, so the plain t interval is too narrow. This one has Nadeau and
    Bengio's correction, which adds the ratio of validation to training images to the variance's factor of 1 / J.

    Args:
        differences: [J], the variant's score minus the baseline's on each of at least two folds.
        fold_count: The number of folds in the partition, which is at least J.
    """
    variance = differences.var(ddof=1) * (1 / len(differences) + 1 / (fold_count - 1))
    margin = stats.t.ppf(0.975, len(differences) - 1) * np.sqrt(variance)
    value = differences.mean()
    return Difference(float(value), float(value - margin), float(value + margin), covers_seeds=True)
