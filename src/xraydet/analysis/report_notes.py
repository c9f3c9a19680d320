"""The paragraphs above a report's tables: what the figures mean, and where rows are not comparable."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from xraydet.analysis.comparison import select_common_folds
from xraydet.analysis.report_tables import list_subset_names
from xraydet.analysis.variant_results import VariantResults

SCORE_TABLE_NOTE = "Scores are percentages: the mean over seeds ± their standard deviation."
COMPARISON_NOTE = (
    "Δ is the difference from the baseline, with a 95% interval that allows for the seeds and for the choice of scans. "
    "One that spans 0 does not show a gain. † marks an interval that is too narrow, because a side has only one seed. "
    "The best measured values are bold."
)
FOLD_MEAN_NOTE = (
    "A row with several folds has the mean over folds ± their standard deviation, after averaging each fold's seeds."
)
FOLD_INTERVAL_NOTE = (
    "Over several folds, Δ is the mean of the paired differences, and its interval is Student's t with Nadeau and "
    "Bengio's correction for overlapping training sets."
)


def build_report_notes(results: Sequence[VariantResults], baseline: VariantResults) -> list[str]:
    """Return the notes on `results`, which are comparable."""
    split = baseline.metrics[0]["split"]
    table_note = f"{SCORE_TABLE_NOTE} {COMPARISON_NOTE}" if len(results) > 1 else SCORE_TABLE_NOTE
    notes = [f"{_describe_scope(results, baseline)}. Baseline: {baseline.label}.", table_note]
    if any(variant.is_cross_validated for variant in results):
        if len(_count_images_by_split(results)) == 1:
            design_note = f"All folds are scored on the same {split} scans."
        elif split == "val":
            design_note = FOLD_INTERVAL_NOTE
        else:
            design_note = f"The folds' {split} splits overlap, so there is no Δ over several folds."
        notes.append(f"{FOLD_MEAN_NOTE} {design_note}")
    return [*notes, *_describe_missing_folds(results, baseline), *_describe_unequal_subsets(results)]


def describe_latencies(results: Sequence[VariantResults]) -> list[str]:
    """Return a sentence on the origin of each kind of latency in `results`."""
    runtimes = {profile["runtime"] for variant in results for profile in variant.profiles}
    notes = [f"Latency is for one scan, on {runtime}." for runtime in runtimes]
    labels = [variant.label for variant in results if any(metrics.get("latency_ms") for metrics in variant.metrics)]
    if labels:
        notes.append(f"The latency of {', '.join(labels)} is as stated for the imported predictions.")
    return notes


def describe_quoted_scores(results: Sequence[VariantResults], baseline: VariantResults) -> str:
    """Return the footnote that says how quoted scores differ from those of `results`."""
    return (
        "Quoted rows are on the papers' own test splits, and were not measured here. "
        f"The other rows are on {_describe_scope(results, baseline)}."
    )


def _describe_scope(results: Sequence[VariantResults], baseline: VariantResults) -> str:
    image_counts = _count_images_by_split(results)
    folds = f" in {len(image_counts)} folds" if len(image_counts) > 1 else ""
    metrics = baseline.metrics[0]
    return f"{sum(image_counts.values()):,} {metrics['split']} scans{folds}, {metrics['protocol']} protocol"


def _count_images_by_split(results: Sequence[VariantResults]) -> dict[str, int]:
    return {run.fingerprint: run.metrics["images"] for variant in results for run in variant.evaluations}


def _describe_missing_folds(results: Sequence[VariantResults], baseline: VariantResults) -> Iterator[str]:
    for variant in results:
        indices = variant.split_by_fold().keys()
        if missing_indices := [index for index in range(variant.fold_count or 0) if index not in indices]:
            yield (
                f"{variant.label} lacks {_format_folds(missing_indices)} of {variant.fold_count}, "
                "so its means are not comparable with those over other folds."
            )
        if variant.fold_count and variant.fold_count == baseline.fold_count:
            common_indices = select_common_folds(variant, baseline)[0].split_by_fold().keys()
            if not common_indices:
                yield f"{variant.label} has no fold in common with the baseline, and therefore no Δ."
            elif indices != baseline.split_by_fold().keys():
                yield f"The Δ of {variant.label} covers only {_format_folds(common_indices)}."


def _describe_unequal_subsets(results: Sequence[VariantResults]) -> Iterator[str]:
    """Describe each subset that some runs lack, or whose counts differ between runs on the same scans."""
    run_count = sum(len(variant.evaluations) for variant in results)
    for name in list_subset_names(results):
        evaluations = [evaluation for variant in results for evaluation in variant.select_subset(name).evaluations]
        if len(evaluations) < run_count:
            yield f"Only {len(evaluations)} of the {run_count} runs have the subset {name}. Its rows cover only those."
        contents = {(run.fingerprint, run.metrics["images"], *_list_box_counts(run.metrics)) for run in evaluations}
        if len(contents) > len({run.fingerprint for run in evaluations}):
            yield f"The subset {name} has different scans in different runs, so its rows are not comparable."


def _format_folds(fold_indices: Iterable[int]) -> str:
    texts = list(map(str, fold_indices))
    return f"{'folds' if len(texts) > 1 else 'fold'} {', '.join(texts)}"


def _list_box_counts(metrics: dict[str, Any]) -> list[int]:
    """Return the number of annotations of each class, independently of the order of the classes."""
    return sorted(values["boxes"] for values in metrics["per_class"].values())
