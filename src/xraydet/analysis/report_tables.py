"""The tables of a report, modeled on those of the papers. Scores are in percent."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

from xraydet.analysis.comparison import VariantComparer
from xraydet.analysis.intervals import Difference
from xraydet.analysis.published import PublishedResult
from xraydet.analysis.tables import Cell, Column, Mean, Row, Table
from xraydet.analysis.variant_results import VariantResults, average_measurements
from xraydet.analysis.variants import Variant, tabulate_differing_options
from xraydet.data.classes import normalize_class_name
from xraydet.evaluation.error_types import ERROR_TYPES

MODEL_COLUMN = Column("Model", is_key=True)

# Columns, by the key of their values in `metrics.json` or `profile.json`.
SCORE_COLUMNS = {
    "precision": Column("P", max),
    "recall": Column("R", max),
    "map50": Column("mAP50", max),
    "map50_95": Column("mAP50:95", max),
}
BOX_SIZE_COLUMNS = {
    "map50": SCORE_COLUMNS["map50"],
    "map75": Column("mAP75", max),
    "map50_95": SCORE_COLUMNS["map50_95"],
    "map_small": Column("AP small", max),
    "map_medium": Column("AP medium", max),
    "map_large": Column("AP large", max),
}
DIFFERENCE_COLUMNS = {"map50": Column("Δ mAP50"), "map50_95": Column("Δ mAP50:95")}
COMPLEXITY_COLUMNS = {"params_fused": Column("Params (M)", min, digits=2), "gflops": Column("GFLOPs", min)}
LATENCY_COLUMNS = {"latency_ms": Column("Latency (ms)", min)}
EFFICIENCY_COLUMNS = {
    **{key: column._replace(digits=2) for key, column in (COMPLEXITY_COLUMNS | LATENCY_COLUMNS).items()},
    "fps": Column("FPS", max),
    "peak_memory_mb": Column("Peak memory (MB)", min),
}
ERROR_HEADERS = {error_type: error_type.capitalize() for error_type in ERROR_TYPES}

NARROW_INTERVAL_NOTE = "† One side has a single seed, so the interval is too narrow."
BOX_SIZE_NOTE = (
    "AP by size is AP50:95. Small boxes cover at most 32 x 32 pixels of the scan, and large ones at least 96 x 96."
)
ERROR_NOTE = "Each value is the gain in mAP50 if only that type of error were fixed, as in TIDE. They do not add up."


def build_score_table(
    results: Sequence[VariantResults], comparer: VariantComparer | None, published: Sequence[PublishedResult]
) -> Table:
    """Build the main table: each variant's scores, their differences from the baseline, and the model's costs."""
    has_folds = any(variant.fold_count for variant in results)
    count_columns = [Column("Runs"), Column("Folds")] if has_folds else [Column("Runs")]
    difference_columns = DIFFERENCE_COLUMNS if len(results) > 1 else {}
    cost_columns = _select_cost_columns(results)
    value_columns = [*SCORE_COLUMNS.values(), *difference_columns.values(), *cost_columns.values()]
    table = Table("scores", "Scores", [MODEL_COLUMN, *count_columns, *value_columns])
    for variant in results:
        counts = [_format_run_counts(variant)]
        if has_folds:
            counts.append(f"{len(variant.split_by_fold())} of {variant.fold_count}" if variant.fold_count else "")
        differences: list[Cell] = [""] * len(difference_columns)
        if comparer and variant is not comparer.baseline and variant.metrics:
            differences = [comparer.estimate_difference(variant, key) for key in difference_columns]
        costs = map(variant.get_cost, cost_columns)
        table.rows.append(Row([variant.label, *counts, *_average_scores(variant), *differences, *costs]))
    estimates = [cell for row in table.rows for cell in row.cells if isinstance(cell, Difference)]
    if comparer and estimates:
        table.notes.append(f"Δ is the difference from {comparer.baseline.label}, with its 95% interval.")
    if not all(estimate.covers_seeds for estimate in estimates):
        table.notes.append(NARROW_INTERVAL_NOTE)
    for result in _select_overall_scores(published):
        cells = [*[""] * len(count_columns), *result.get_cells(SCORE_COLUMNS), *[""] * len(difference_columns)]
        table.rows.append(Row([result.model, *cells, *result.get_cells(cost_columns)], source=result.source))
    return table


def build_ablation_table(results: Sequence[VariantResults], published: Sequence[PublishedResult]) -> Table | None:
    """Build the table with a tick column for each module or option by which a row differs from its base model.

    It has the base models that occur in several rows with different ticks, and is None if there is none.
    """
    ticks_by_label: dict[str, list[str]] = {}
    ablated: list[tuple[str, VariantResults]] = []
    for base_name in dict.fromkeys(variant.model_name.base for variant in results if variant.model_name):
        family = [variant for variant in results if variant.model_name and variant.model_name.base == base_name]
        ticks_by_label |= {variant.label: _list_ticks(variant, family) for variant in family}
        if len({tuple(ticks_by_label[variant.label]) for variant in family}) > 1:
            family.sort(key=lambda variant: len(ticks_by_label[variant.label]))
            ablated += [(base_name, variant) for variant in family]
    if not ablated:
        return None

    # Columns are in the order of the row with the most ticks, which is that of the network's stages.
    tick_lists = sorted((ticks_by_label[variant.label] for _, variant in ablated), key=len, reverse=True)
    tick_names = list(dict.fromkeys(name for ticks in tick_lists for name in ticks))
    cost_columns = _select_cost_columns([variant for _, variant in ablated])
    columns = [MODEL_COLUMN, *map(Column, tick_names), *SCORE_COLUMNS.values(), *cost_columns.values()]
    table = Table("ablation", "Ablation", columns)
    tick_counts = Counter((base_name, *ticks_by_label[variant.label]) for base_name, variant in ablated)
    rows = []
    quoted_rows = []
    for base_name, variant in ablated:
        ticks = ticks_by_label[variant.label]
        tick_cells = [name in ticks for name in tick_names]
        assert variant.model_name
        is_derived = variant.label.partition(" (")[0] == variant.model_name.text  # and not named by the user
        label = base_name if is_derived and tick_counts[base_name, *ticks] == 1 else variant.label
        costs = map(variant.get_cost, cost_columns)
        rows.append(Row([label, *tick_cells, *_average_scores(variant), *costs], base_name))
        for result in _select_overall_scores(published):
            if result.model == variant.model_name.text and tuple(ticks) == variant.model_name.modules:
                values = result.get_cells([*SCORE_COLUMNS, *cost_columns])
                row = Row([base_name, *tick_cells, *values], base_name, result.source)
                quoted_rows += [] if row in quoted_rows else [row]
    for section in (rows, quoted_rows):
        table.rows += sorted(section, key=partial(_get_ablation_sort_key, [name for name, _ in ablated]))
    return table


def build_fold_table(results: Sequence[VariantResults]) -> Table | None:
    """Build the table with a row for each fold of each cross-validated variant. Return None if there is none."""
    score_columns = [Column(column.header) for column in SCORE_COLUMNS.values()]  # No fold is the best.
    count_columns = [Column("Fold", is_key=True), Column("Scans"), Column("Runs")]
    table = Table("folds", "Folds", [MODEL_COLUMN, *count_columns, *score_columns])
    for variant in results:
        results_by_fold = variant.split_by_fold()
        for fold_index in range(variant.fold_count or 0):
            fold = results_by_fold.get(fold_index, VariantResults(variant.label, []))
            image_count = fold.metrics[0]["images"] if fold.metrics else None
            cells = [variant.label, fold_index, image_count, len(fold.metrics), *_average_scores(fold)]
            table.rows.append(Row(cells, variant.label))
    return table if table.rows else None


def build_class_table(results: Sequence[VariantResults], published: Sequence[PublishedResult]) -> Table | None:
    """Build the table of AP50 by class. Return None if no run finished."""
    class_names, means_by_label = compute_class_means(results)
    columns = [MODEL_COLUMN, *(Column(name, max) for name in class_names), SCORE_COLUMNS["map50"]]
    table = Table("classes", "AP50 by class", columns)
    for variant in results:
        table.rows.append(Row([variant.label, *means_by_label[variant.label], *_average_scores(variant, ["map50"])]))
    for result in published:
        if result.class_ap50:
            cells = [result.class_ap50.get(normalize_class_name(name), "") for name in class_names]
            table.rows.append(Row([result.model, *cells, *result.get_cells(["map50"])], source=result.source))
    return table if class_names else None


def build_box_size_table(results: Sequence[VariantResults]) -> Table | None:
    """Build the table of AP75 and of AP by box size. Return None if no run has them."""
    if not any("map75" in metrics for variant in results for metrics in variant.metrics):
        return None
    rows = [Row([variant.label, *_average_scores(variant, BOX_SIZE_COLUMNS)]) for variant in results]
    columns = [MODEL_COLUMN, *BOX_SIZE_COLUMNS.values()]
    return Table("box_sizes", "AP75 and AP by box size", columns, rows, [BOX_SIZE_NOTE])


def build_error_table(results: Sequence[VariantResults]) -> Table | None:
    """Build the table of the mAP50 that is lost to each type of error. Return None if no run has those values."""
    means_by_label = compute_error_means(results)
    if not any(map(any, means_by_label.values())):
        return None
    columns = [MODEL_COLUMN, SCORE_COLUMNS["map50"], *(Column(header, min) for header in ERROR_HEADERS.values())]
    rows = [
        Row([variant.label, *_average_scores(variant, ["map50"]), *means_by_label[variant.label]])
        for variant in results
    ]
    return Table("errors", "mAP50 lost to each type of error", columns, rows, [ERROR_NOTE])


def build_subset_table(results: Sequence[VariantResults], published: Sequence[PublishedResult]) -> Table | None:
    """Build the table with a row for each non-empty subset and each variant. Return None if there is no such subset.

    A row covers the runs that have the subset. If its size differs between them, the row gives the range.
    """
    columns = [Column("Subset", is_key=True), Column("Scans"), MODEL_COLUMN, Column("Runs"), *SCORE_COLUMNS.values()]
    table = Table("subsets", "Subsets", columns)
    for name in list_subset_names(results):
        for variant in results:
            subset = variant.select_subset(name)
            image_counts = sorted({metrics["images"] for metrics in subset.metrics})
            size: Cell = next(iter(image_counts), None)
            if len(image_counts) > 1:
                size = f"{image_counts[0]} to {image_counts[-1]}"
            table.rows.append(Row([name, size, variant.label, len(subset.metrics), *_average_scores(subset)], name))
        for result in published:
            if result.subset == name:
                cells = [name, "", result.model, "", *result.get_cells(SCORE_COLUMNS)]
                table.rows.append(Row(cells, name, result.source))
    return table if table.rows else None


def list_subset_names(results: Sequence[VariantResults]) -> list[str]:
    """Return the names of the subsets that have an image in any run."""
    names = (
        name
        for variant in results
        for metrics in variant.metrics
        for name, subset in metrics["subsets"].items()
        if subset and subset["images"]
    )
    return list(dict.fromkeys(names))


def build_config_table(variants: Sequence[Variant]) -> Table | None:
    """Build the table of the options in which `variants` differ. Return None if there are none.

    Unlike the labels it lists all of them, so that the effect of one option is not attributed to another.
    """
    rows = [Row([key, *values]) for key, values in tabulate_differing_options(variants).items()]
    columns = [Column("Setting", is_key=True), *(Column(variant.label) for variant in variants)]
    return Table("settings", "Settings that differ", columns, rows) if rows else None


def build_efficiency_table(variants: Sequence[Variant], published: Sequence[PublishedResult]) -> Table:
    """Build the table of `profile` runs, with a row for each runtime and each variant that was measured on it."""
    table = Table("efficiency", "Efficiency", [MODEL_COLUMN, Column("Device"), *EFFICIENCY_COLUMNS.values()])
    for runtime in dict.fromkeys(run.profile["runtime"] for variant in variants for run in variant.runs if run.profile):
        for variant in variants:
            if profiles := variant.select_profiles(runtime):
                means = [average_measurements(profiles, key) for key in EFFICIENCY_COLUMNS]
                table.rows.append(Row([variant.label, runtime, *means], runtime))
    for result in published:
        if result.device:
            cells = [result.model, result.device, *result.get_cells(EFFICIENCY_COLUMNS)]
            table.rows.append(Row(cells, result.device, result.source))
    return table


def compute_class_means(results: Sequence[VariantResults]) -> tuple[list[str], dict[str, list[Mean | None]]]:
    """Return the class names of the first finished run, and by variant label the mean AP50 of each of those classes."""
    class_names = next((list(variant.metrics[0]["per_class"]) for variant in results if variant.metrics), [])
    means_by_label = {
        variant.label: [variant.average_score(partial(_get_class_ap, name)) for name in class_names]
        for variant in results
    }
    return class_names, means_by_label


def compute_error_means(results: Sequence[VariantResults]) -> dict[str, list[Mean | None]]:
    """Return, by variant label, the mean mAP50 that is lost to each of ERROR_TYPES."""
    return {
        variant.label: [variant.average_score(partial(_get_lost_ap, error_type)) for error_type in ERROR_TYPES]
        for variant in results
    }


def _get_class_ap(class_name: str, metrics: dict[str, Any]) -> float | None:
    ap_by_class = {normalize_class_name(name): values["ap50"] for name, values in metrics["per_class"].items()}
    return ap_by_class.get(normalize_class_name(class_name))


def _get_lost_ap(error_type: str, metrics: dict[str, Any]) -> float | None:
    return metrics.get("ap50_lost", {}).get(error_type)


def _list_ticks(variant: VariantResults, family: Sequence[VariantResults]) -> list[str]:
    """Return the modules of `variant`, and its label's options whose values differ from the first row's in `family`."""
    assert variant.model_name
    first_options = family[0].label_options
    options = [f"{key}={value}" for key, value in variant.label_options.items() if first_options.get(key) != value]
    return [*variant.model_name.modules, *options]


def _get_ablation_sort_key(base_names: Sequence[str], row: Row) -> tuple[int, int, list[int]]:
    tick_indices = [index for index, cell in enumerate(row.cells) if cell is True]
    return base_names.index(row.group), len(tick_indices), tick_indices


def _select_cost_columns(results: Sequence[VariantResults]) -> Mapping[str, Column]:
    has_latency = any(variant.get_cost("latency_ms") for variant in results)
    return COMPLEXITY_COLUMNS | LATENCY_COLUMNS if has_latency else COMPLEXITY_COLUMNS


def _select_overall_scores(published: Sequence[PublishedResult]) -> list[PublishedResult]:
    return [result for result in published if not result.subset and "map50_95" in result.values]


def _format_run_counts(variant: VariantResults) -> str:
    """Return text such as `2, 1 failed, 1 unfinished`."""
    failure_counts = Counter((run.failure or "").partition(":")[0] for run in variant.failed_runs)
    failure_texts = [f"{count} {status}" for status, count in sorted(failure_counts.items())]
    return ", ".join([str(len(variant.metrics)), *failure_texts])


def _average_scores(variant: VariantResults, keys: Iterable[str] = SCORE_COLUMNS) -> list[Mean | None]:
    return [variant.average_score(methodcaller("get", key)) for key in keys]
