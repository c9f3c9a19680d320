"""The rows of a report: their results on one split, their names, their latencies and the baseline."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from xraydet.analysis.folds import Evaluation, find_partition_conflict
from xraydet.analysis.runs import Run, read_metrics
from xraydet.analysis.variant_results import VariantResults
from xraydet.analysis.variants import Variant, group_runs_by_variant, has_same_network
from xraydet.errors import UserError, format_suggestions

log = logging.getLogger(__name__)


class ReportRows(NamedTuple):
    """The rows of a report.

    Attributes:
        scored_variants: Those of `train` and `eval` runs.
        results: The comparable results of each of `scored_variants`.
        baseline: One of `results`, or None if no run finished.
        profiled_variants: Those of `profile` runs.
    """

    scored_variants: list[Variant]
    results: list[VariantResults]
    baseline: VariantResults | None
    profiled_variants: list[Variant]


def load_report_rows(
    runs: Sequence[Run], *, split: str | None, baseline: str | None, names: Sequence[str]
) -> ReportRows:
    """Group `runs` into rows, and read their results.

    Args:
        runs: Runs of `train`, `eval` and `profile`.
        split: The split to compare on. None selects the first of test, val and train that all finished runs have.
            If all are folds of a cross-validation, val comes first.
        baseline: The label of a row, or the directory of one of its runs. None selects the first finished row.
        names: Entries `ROW=NAME`, in which ROW is like `baseline`.
    """
    scored_runs = [run for run in runs if not run.profile]
    scored_variants = group_runs_by_variant(scored_runs)
    profiled_variants = group_runs_by_variant([run for run in runs if run.profile])
    _rename_variants(scored_variants, profiled_variants, names)
    split = split or _find_common_split(scored_runs)
    results = [_load_variant_results(variant, split) for variant in scored_variants]
    _check_results_comparable(results)
    results = _add_profiles(results, scored_variants, profiled_variants)

    finished_variants = [variant for variant, result in zip(scored_variants, results, strict=True) if result.metrics]
    if baseline is not None:
        finished_variants = [_find_variant(finished_variants, baseline, f"baseline={baseline}", "finished rows")]
    baseline_results = results[scored_variants.index(finished_variants[0])] if finished_variants else None
    return ReportRows(scored_variants, results, baseline_results, profiled_variants)


def _rename_variants(scored: Sequence[Variant], profiled: Sequence[Variant], names: Sequence[str]) -> None:
    """Apply `names` in place. A scored row and a profiled row with one label are renamed together."""
    scored_labels = {variant.label for variant in scored}
    variants = [*scored, *(variant for variant in profiled if variant.label not in scored_labels)]
    new_labels = {}
    for entry in names:
        selector, _, name = (part.strip() for part in entry.rpartition("="))
        if not selector or not name:
            raise UserError(f"The entry '{entry}' of names must be ROW=NAME, where ROW is a label or a run directory.")
        new_labels[_find_variant(variants, selector, f"'{selector}' in names", "rows").label] = name
    for variant in (*scored, *profiled):
        variant.label = new_labels.get(variant.label, variant.label)
    for table_variants in (scored, profiled):
        for label, count in Counter(variant.label for variant in table_variants).items():
            if count > 1:
                raise UserError(f"names gives {count} rows the name '{label}'. Give each row its own name.")


def _find_variant(variants: Sequence[Variant], selector: str, option_text: str, noun: str) -> Variant:
    """Return the variant whose label is `selector`, or else the one that has a run in or below that directory."""
    directory = Path(selector).expanduser().resolve()
    candidates = [variant for variant in variants if variant.label == selector] or [
        variant
        for variant in variants
        if any(run.directory.resolve().is_relative_to(directory) for run in variant.runs)
    ]
    if len(candidates) != 1:
        suggestions = format_suggestions(selector, (variant.label for variant in variants))
        raise UserError(
            f"{option_text} matches {len(candidates)} {noun}, and must match one, by its label or by a run directory. "
            f"{suggestions}"
        )
    return candidates[0]


def _find_common_split(runs: Sequence[Run]) -> str:
    finished_runs = [run for run in runs if not run.failure]
    is_cross_validation = all(run.fold for run in finished_runs)
    for split in ("val", "test", "train") if is_cross_validation else ("test", "val", "train"):
        if all(split in run.result_directories for run in finished_runs):
            return split
    listing = "".join(f"\n  {run.directory}: {', '.join(run.result_directories)}" for run in finished_runs)
    raise UserError(
        f"These runs were scored on different splits, and cannot be compared. Run eval on one split.{listing}"
    )


def _load_variant_results(variant: Variant, split: str) -> VariantResults:
    """Read the metrics on `split` of each run of `variant`. Of several with one fold and seed, the first counts."""
    evaluations: dict[object, Evaluation] = {}
    for run in variant.runs:
        if run.failure:
            continue
        if split not in run.result_directories:
            raise UserError(
                f"{run.directory} was not scored on {split}. Run eval with split={split}, and report on its output."
            )
        directory = run.result_directories[split]
        key = (run.fold and run.fold.fold_index, run.config.get("seed", run.directory))
        evaluation = Evaluation(directory, read_metrics(directory), run.fold, run.training_directory)
        counted = evaluations.setdefault(key, evaluation)
        if counted.fingerprint != evaluation.fingerprint:
            evaluations[directory] = evaluation  # It is no repetition, and `_check_results_comparable` rejects it.
        elif counted is not evaluation:
            log.warning("%s has the same config and seed as %s, and is skipped.", run.directory, counted.directory)
    failed_runs = [run for run in variant.runs if run.failure]
    return VariantResults(
        variant.label, list(evaluations.values()), failed_runs, variant.model_name, variant.label_options
    )


def _add_profiles(
    results: Sequence[VariantResults], scored: Sequence[Variant], profiled: Sequence[Variant]
) -> list[VariantResults]:
    """Give each of `results` the profiles of its network, on the one runtime that has the most of those networks."""
    matches = [[other for other in profiled if has_same_network(variant, other)] for variant in scored]
    runtime_counts = Counter(
        runtime
        for others in matches
        for runtime in dict.fromkeys(run.profile["runtime"] for other in others for run in other.runs if run.profile)
    )
    runtime = max(runtime_counts, key=runtime_counts.__getitem__, default="")
    return [
        replace(result, profiles=[profile for other in others for profile in other.select_profiles(runtime)])
        for result, others in zip(results, matches, strict=True)
    ]


def _check_results_comparable(results: Sequence[VariantResults]) -> None:
    """Raise UserError unless all runs have one protocol, and either one split or the folds of one partition."""
    evaluations = [evaluation for variant in results for evaluation in variant.evaluations]
    mismatch_descriptions = {
        "protocol": "with different protocols",
        "split_fingerprint": "on splits with different images or annotations",
    }
    for key, description in mismatch_descriptions.items():
        directory_by_value = {evaluation.metrics[key]: evaluation.directory for evaluation in evaluations}
        if len(directory_by_value) <= 1:
            continue
        cause = ""
        if key == "split_fingerprint" and any(evaluation.fold for evaluation in evaluations):
            conflict = find_partition_conflict(evaluations)
            if conflict is None:
                continue
            cause = f"They are not the folds of one partition: {conflict} "
        listing = "".join(f"\n  {directory}: {key}={value}" for value, directory in directory_by_value.items())
        raise UserError(
            f"These runs were scored {description}, and cannot be compared. {cause}"
            f"Run eval on each with the same data, split and protocol.{listing}"
        )
