"""Scores the models and their ensembles on the same cases, with their lesion confidences."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.evaluation.mask_pairs import read_nnunet_mask
from nnunet_sunetpp.evaluation.probabilities import create_npz_reader, find_region_peaks
from nnunet_sunetpp.experiments import held_out
from nnunet_sunetpp.experiments.compare import ensembles as ensembling
from nnunet_sunetpp.experiments.compare.ensembles import PROBABILITY_LOCK
from nnunet_sunetpp.experiments.compare.entries import Entry, EvaluationSplit, SeedResult
from nnunet_sunetpp.experiments.compare.runs import LATER_CASES_NAME, Run, RunsByModel
from nnunet_sunetpp.experiments.compare.score_cache import CaseScores, ScoreCache
from nnunet_sunetpp.experiments.evaluate import score_case
from nnunet_sunetpp.experiments.held_out import has_saved_probabilities
from nnunet_sunetpp.imaging.volumes.raster_files import find_spacing_file
from nnunet_sunetpp.storage.documents import compute_file_digest
from nnunet_sunetpp.storage.fold import Fold
from nnunet_sunetpp.storage.label_sets import LabelSet, Region, read_label_set
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.peaks import PeakRecord, Peaks
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.utils.reporting import Progress, log, track_progress


def load_or_compute_peaks(case: str, mask: Path, labels: LabelSet) -> dict[Region, Peaks]:
    """Load the ``PeakRecord`` of ``mask``, or compute it from the .npz file and save it.

    Other trainers and earlier releases write no record. Return ``{}`` if neither file is usable.
    """
    record = PeakRecord(mask, case)
    if (peaks := record.load()) is not None:
        return peaks
    if not _has_probabilities(record):
        return {}
    predicted = read_nnunet_mask(mask)
    with PROBABILITY_LOCK:
        try:
            read_region = create_npz_reader(record.probabilities, predicted.file_grid, labels)
            volumes = ((region, read_region(region)) for region in labels.names)
            peaks = {
                region: find_region_peaks(volume, predicted, region)
                for region, volume in volumes
                if volume
            }
        except SunetppError as error:  # The masks can still be compared.
            log.warning("%s", error)
            return {}
    with suppress(SunetppError):  # The results may be read-only.
        record.save(peaks, from_file=True)
    return peaks


def _has_probabilities(record: PeakRecord) -> bool:
    """Whether the .npz file is current. Predicting without probabilities leaves a stale one."""
    directory = record.mask.parent
    if (fold := Fold(directory.parent)).validation == directory:
        return fold.has_probabilities([record.case])
    return has_saved_probabilities(directory) and record.probabilities.exists()


_MAX_THREAD_COUNT = 4

EnsembleMembers = Sequence[tuple[str, ...]]


@dataclass(frozen=True)
class _CaseSet:
    """``name`` is a valid directory name. ``mask(run, case)`` returns the prediction's path."""

    name: str
    references: dict[str, Path]
    labels: LabelSet
    mask: Callable[[Run, str], Path]


@dataclass
class ComparisonScorer:
    """Appends a sentence to ``caveats`` for each ensemble or test set that it omits."""

    dataset_snapshot: Snapshot
    runs_by_model: RunsByModel
    baseline: str | None
    labels: LabelSet
    tolerance_mm: float
    caveats: list[str]
    progress: Progress | None = None

    @property
    def runs(self) -> list[Run]:
        return [run for runs in self.runs_by_model.values() for run in runs]

    def list_possible_ensembles(self) -> list[tuple[str, ...]]:
        """Only the newest version takes part, since the others have not predicted every case."""
        version = max(run.version for run in self.runs)
        newest = {
            name: runs
            for name, runs in self.runs_by_model.items()
            if runs[0].version == version and not any(f.later_cases for f in runs[0].folds.values())
        }
        if len(newest) < 2:
            return []
        eligible = {
            name: runs
            for name, runs in newest.items()
            if all(f.files.has_probabilities(f.cases) for run in runs for f in run.folds.values())
        }
        if excluded := [name for name in newest if name not in eligible]:
            self.caveats.append(
                f"No ensemble has {', '.join(excluded)}, for lack of saved probabilities. "
                f"sunetpp crossval adds them."
            )
        return ensembling.list_candidate_ensembles(eligible)

    def score_validation_split(self, ensemble_members: EnsembleMembers) -> EvaluationSplit:
        folds, file_extension = (
            {run: run.get_validation_folds() for run in self.runs},
            self.dataset_snapshot.dataset.file_extension,
        )
        if not (shared := sorted(set(self.dataset_snapshot.cases).intersection(*folds.values()))):
            raise SunetppError("These runs have no validation case in common.")

        for run in self.runs:
            self._predict_later_cases(run)

        def get_mask_path(run: Run, case: str) -> Path:
            return run.get_prediction_path(case, folds[run][case], file_extension)

        references = {case: self.dataset_snapshot.cases[case].mask for case in shared}
        entries = self._create_entries(ensemble_members)
        self._score_entries(entries, _CaseSet("validation", references, self.labels, get_mask_path))
        patients = {case: self.dataset_snapshot.patients.get(case, case) for case in references}
        return EvaluationSplit(references, patients, entries, self.baseline)

    def _predict_later_cases(self, run: Run) -> None:
        """Each fold predicts alone, as it does for the cases of its own validation."""
        for number, fold in run.folds.items():
            if not fold.later_cases:
                continue
            view = self.dataset_snapshot.get_held_out_view(LATER_CASES_NAME, fold.later_cases)
            if not held_out.is_predicted(view, run.model.folder, [number], False):
                if not all(files.images for files in view.test_cases.values()):
                    raise SunetppError(
                        f"{run.name} cannot predict added cases without {view.dataset.raw}."
                    )
                log.info("Predicting the added cases with fold %d of %s.", number, run.name)
                model = StoredModel(run.model.folder, [str(number)])
                held_out.predict_in_process(view, model, False)

    def score_test_split(
        self,
        dataset_snapshot: Snapshot,
        ensemble_members: EnsembleMembers,
        best_folds: Mapping[str, list[Run]],
        should_predict: bool,
    ) -> EvaluationSplit | None:
        """Score the snapshot's test cases. ``should_predict`` computes missing predictions."""
        cohort, files = dataset_snapshot.cohort, held_out.get_test_case_files(dataset_snapshot)
        title = f"test set {cohort.name}" if cohort else "test set"

        def is_predicted(run: Run, probabilities: bool = False) -> bool:
            return held_out.is_predicted(
                dataset_snapshot, run.model.folder, [*run.folds], probabilities
            )

        def predict_missing(runs: Sequence[Run], probabilities: bool) -> None:
            for run in (run for run in runs if not is_predicted(run)):
                log.info("Predicting the %s with %s.", title, run.name)
                held_out.predict_in_process(dataset_snapshot, run.model, probabilities)

        def get_mask_path(run: Run, case: str) -> Path:
            directory = held_out.get_predictions_directory(
                dataset_snapshot, run.model.folder, [*run.folds]
            )
            return directory / files[case].mask.name

        # crossval predicts only with the current version, and --add may have added test cases.
        earlier_runs = [run for run in self.runs if run.version < dataset_snapshot.version]
        is_needed = not cohort and all(map(is_predicted, {*self.runs} - {*earlier_runs}))
        missing_runs = self.runs if should_predict else earlier_runs if is_needed else ()
        predict_missing(missing_runs, bool(ensemble_members))
        if unpredicted := [run.name for run in self.runs if not is_predicted(run)]:
            command = f"compare --test-set {cohort.name}=DIR" if cohort else "crossval"
            self.caveats.append(
                f"The {title} is left out, since it is not predicted with these folds of "
                f"{', '.join(unpredicted)}. sunetpp {command} does that."
            )
            return None
        predict_missing([run for runs in best_folds.values() for run in runs], False)
        eligible = {
            n for n, runs in self.runs_by_model.items() if all(is_predicted(r, True) for r in runs)
        }
        entries = self._create_entries(
            [members for members in ensemble_members if eligible.issuperset(members)]
        )
        best_fold_entries = [
            Entry(name, [SeedResult((r,)) for r in runs]) for name, runs in best_folds.items()
        ]
        references = {case: case_paths.mask for case, case_paths in files.items()}
        name = f"test_set_{cohort.name}" if cohort else "test"
        self._score_entries(
            [*entries, *best_fold_entries],
            _CaseSet(name, references, self._get_test_labels(dataset_snapshot), get_mask_path),
        )
        patients = {
            c: dataset_snapshot.patients[cohort.qualify_name(c) if cohort else c] for c in files
        }
        return EvaluationSplit(references, patients, entries, self.baseline, best_fold_entries)

    def _get_test_labels(self, dataset_snapshot: Snapshot) -> LabelSet:
        if dataset_snapshot.cohort is None:
            return self.labels
        if dataset_snapshot.cohort.dataset_json:
            cohort_labels = read_label_set(dataset_snapshot.cohort.folder / "dataset.json")
            return replace(cohort_labels, names=self.labels.names)
        return replace(self.labels, unknown_spacing=frozenset())

    def _create_entries(self, ensemble_members: EnsembleMembers) -> list[Entry]:
        """An ensemble joins its members' first seeds, then their second seeds, and so on."""
        entries = []
        for names in (*((name,) for name in self.runs_by_model), *ensemble_members):
            seeds = zip(*(self.runs_by_model[name] for name in names), strict=False)
            entries.append(Entry(" + ".join(names), [SeedResult(members) for members in seeds]))
        return entries

    def _score_entries(self, entries: Sequence[Entry], cases: _CaseSet) -> None:
        """Fill in each repeat's masks and table."""
        repeats, labels = [r for entry in entries for r in entry.repeats], cases.labels
        digests = {case: compute_file_digest(path) for case, path in cases.references.items()}
        rules = [[*labels.names], sorted(labels.declared), labels.ignore, self.tolerance_mm]
        directories = {
            r: ensembling.create_ensemble_directory(r.members, cases.name)
            for r in repeats
            if r.members[1:]
        }
        caches = {}
        for repeat in repeats:
            # A validation case has the same mask, whichever other folds are compared.
            folds = [] if cases.name == "validation" else map(str, repeat.members[0].folds)
            cache_key = [
                cases.name,
                *folds,
                *sorted(run.model.folder.name for run in repeat.members),
            ]
            caches[repeat] = ScoreCache(self.dataset_snapshot.dataset.results, cache_key)

        def score_task(task: tuple[SeedResult, str]) -> tuple[Path, CaseScores]:
            repeat, case = task
            member_masks = [cases.mask(run, case) for run in repeat.members]
            if member_masks[1:]:
                mask, peaks = (
                    ensembling.merge_case(repeat.members, member_masks, directories[repeat]),
                    {},
                )
            else:
                mask, peaks = member_masks[0], load_or_compute_peaks(case, member_masks[0], labels)
            files = [
                digests[case],
                compute_file_digest(mask),
                [(r, p.voxels, p.confidence) for r, p in peaks.items()],
            ]
            arguments = (case, cases.references[case], mask, labels, self.tolerance_mm, True)
            spacing_files = filter(None, map(find_spacing_file, (cases.references[case], mask)))
            inputs = [
                files,
                rules,
                case in labels.unknown_spacing,
                *sorted(labels.unannotated.get(case, ())),
                *map(compute_file_digest, spacing_files),
            ]
            return mask, caches[repeat].get(
                case, inputs, lambda: score_case(*arguments, peaks=peaks)
            )

        tasks = [(repeat, case) for repeat in repeats for case in cases.references]
        task = f"Scoring the {cases.name.replace('test_set_', '')} masks"
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREAD_COUNT)) as pool:
            scored = track_progress(pool.map(score_task, tasks), task, len(tasks), self.progress)
            for (repeat, case), (mask, scores) in zip(tasks, scored, strict=True):
                repeat.masks[case], repeat.table[case] = mask, scores
        for cache in caches.values():
            cache.save()
