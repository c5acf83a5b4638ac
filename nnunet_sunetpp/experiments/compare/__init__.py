"""Writes a comparison as one page, as tables and as figures."""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_sunetpp import __version__
from nnunet_sunetpp.evaluation.scores import DEFAULT_TOLERANCE_MM
from nnunet_sunetpp.experiments.compare import figures
from nnunet_sunetpp.experiments.compare.comparison import Comparison, build_comparison
from nnunet_sunetpp.experiments.compare.detection import DetectionComparison
from nnunet_sunetpp.experiments.compare.examples import build_examples, draw_examples
from nnunet_sunetpp.experiments.compare.methods import format_methods_paragraph
from nnunet_sunetpp.experiments.compare.presentation import keep_best_ensemble
from nnunet_sunetpp.experiments.compare.tables import build_comparison_tables
from nnunet_sunetpp.experiments.compare.verdict import summarize_comparison
from nnunet_sunetpp.experiments.compare.volumes import build_agreement_table
from nnunet_sunetpp.experiments.evaluate import write_score_tables
from nnunet_sunetpp.report.pages import render_page
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.outputs import open_comparison_directory
from nnunet_sunetpp.utils.atomic import write_text
from nnunet_sunetpp.utils.reporting import Progress


def compare(
    dataset: int | str,
    output_dir: str | Path | None = None,
    *,
    models: Sequence[str] | None = None,
    folds: Sequence[int] | None = None,
    seeds: Sequence[int] | None = None,
    baseline: str | None = None,
    names: Mapping[str, str] | None = None,
    test_sets: Mapping[str, str | Path] | None = None,
    best_fold: bool = False,
    allow_unequal: bool = False,
    ensembles: bool = True,
    pictures: bool = True,
    tolerance_mm: float = DEFAULT_TOLERANCE_MM,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> tuple[Comparison, Path]:
    """Compare a data set's finished runs and write a report, as `sunetpp compare` does.

    Args:
        dataset: The data set's ID or name.
        output_dir: The report directory. The default is `comparison`, among the results.
        models: The models to compare. The default is all finished runs.
        folds: The folds to use. The default is all finished folds.
        seeds: The seeds to use. The default is all finished seeds.
        baseline: If given, each model is tested against this model only.
        names: For a model's name, the name to show in the report.
        test_sets: For each external test set's name, its directory.
        best_fold: Whether to add a row for the fold that did best in validation.
        allow_unequal: Whether to show an unfair comparison, marked as such.
        ensembles: Whether to score ensembles of the models too.
        pictures: Whether to draw scans and 3D surfaces.
        tolerance_mm: The tolerance of the normalised surface Dice (NSD), in pixels for PNG, BMP
            and TIFF.
        overwrite: Whether to replace files that sunetpp did not write, or that were edited.
        progress: A function `progress(task, done, total)`, which counts the scored masks.

    Returns:
        The comparison, and the path of its `report.html`.

    Raises:
        SunetppError: If there are no finished runs, or they are not comparable.

    Example:
        ```python
        from nnunet_sunetpp import compare

        comparison, report = compare(3, baseline="nnunet-2d")
        print(comparison.best.name, report)
        ```
    """
    output = Path(output_dir or Dataset.find(dataset).results / "comparison")
    destination = open_comparison_directory(output, overwrite)
    destination.check_overwrite_allowed(["report.html"])
    comparison = build_comparison(
        dataset,
        models,
        folds,
        seeds=seeds,
        baseline=baseline,
        names=names,
        test_sets=test_sets,
        best_fold=best_fold,
        allow_unequal=allow_unequal,
        ensembles=ensembles,
        tolerance_mm=tolerance_mm,
        progress=progress,
    )
    tables = build_comparison_tables(comparison)
    example_cases = build_examples(comparison) if pictures else []
    drawings, models_without_curves = draw_examples(example_cases, comparison.labels), {}
    for section in comparison.report_sections:
        prefix, split = section.prefix, section.split
        detection = DetectionComparison(split, comparison.lesion_labels)
        models_without_curves[prefix] = detection.models_without_curves
        tables += [
            replace(table, key=prefix + table.key, title=f"{table.title}, {section.title_suffix}")
            for table in (
                *detection.build_tables(),
                build_agreement_table(split, comparison.labels),
            )
            if table.rows
        ]
        split_drawings = figures.draw_split_figures(comparison, detection)
        drawings |= {prefix + name: drawing for name, drawing in split_drawings.items()}
    tables = [keep_best_ensemble(table, comparison.validation) for table in tables]
    methods = format_methods_paragraph(comparison)
    page = render_page(
        "comparison.html",
        comparison=comparison,
        verdict=summarize_comparison(comparison),
        tables={table.key: table for table in tables},
        figures=drawings,
        lacking=models_without_curves,
        examples=[example for example in example_cases if example.jpegs],
        methods=methods,
        version=__version__,
    )
    with destination.stage_files() as staging:
        for table in tables:
            table.write(staging / "tables", comparison.problems)
        for name, drawing in drawings.items():
            drawing.write(staging / "figures", name)
        for section in comparison.report_sections:
            for entry in section.split.entries:
                for repeat in entry.repeats:
                    scores = staging / "scores" / section.folder / _sanitize_file_name(repeat.name)
                    write_score_tables(scores, repeat.table, comparison.length_unit)
        write_text(staging / "methods.txt", methods + "\n")
        write_text(staging / "report.html", page)
    return comparison, output / "report.html"


def _sanitize_file_name(entry_name: str) -> str:
    name = re.sub(r"[^\w+=.,-]+", "_", entry_name.replace(" + ", "+"))
    return name if len(name) < 150 else f"{name[:140]}_{zlib.crc32(name.encode()):08x}"
