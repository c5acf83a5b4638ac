"""A directory with one model's predictions, and a provenance record for each case."""

import hashlib
import json
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnunet_sunetpp.errors import SunetppError, make_output_exists_error
from nnunet_sunetpp.imaging.volumes.files import get_image_stem, is_image_file
from nnunet_sunetpp.storage.documents import DIGEST_LENGTH, compute_file_digest
from nnunet_sunetpp.storage.outputs import OutputRecord, hold_lock
from nnunet_sunetpp.utils import atomic

MANIFEST_DIRECTORY = ".sunetpp"
_NNUNET_ARGUMENTS_FILE = "predict_from_raw_data_args.json"


def compute_json_checksum(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:DIGEST_LENGTH]


def compute_scan_checksum(files: Sequence[Path]) -> str:
    return compute_json_checksum(list(map(compute_file_digest, files)))


def is_unedited_prediction(path: Path) -> bool:
    """Whether ``predict`` wrote the mask or DICOM file ``path``, and nothing has changed it."""
    directory, stem = path.parent, get_image_stem(path)
    record_paths = (
        directory / MANIFEST_DIRECTORY / f"{case}.json" for case in (stem, Path(stem).stem)
    )
    return any(
        OutputRecord.read(directory, record_path, overwrite=True).is_unmodified(path.name)
        for record_path in record_paths
    )


@dataclass
class PredictionDirectory:
    """``recipe`` is a checksum of the models and options, and ``scan`` of a case's input files.

    Each case's record holds these checksums, file names, and the case's row of review.csv.
    """

    path: Path
    recipe: str
    overwrite: bool
    _superseded: list[OutputRecord] = field(default_factory=list, init=False)

    @contextmanager
    def lock_for_writing(self, cases: Collection[str]) -> Iterator[Path]:
        """Lock the directory, and yield a staging directory for each case's uncommitted files."""
        manifest_directory = self.path / MANIFEST_DIRECTORY
        with hold_lock(
            manifest_directory / "lock",
            f"Another prediction is writing to {self.path}. Wait for it, or choose another -o.",
        ):
            self._check_single_recipe(set(cases))
            # Earlier releases left this directory when they were killed.
            shutil.rmtree(manifest_directory / "staging", ignore_errors=True)
            atomic.remove_stale_temporary_files(manifest_directory)
            with atomic.create_temporary_directory(self.path) as staging:
                yield staging

    def is_finished(self, case: str, scan: str, expected_files: Collection[str]) -> bool:
        """Return whether all ``expected_files`` exist. Raise if any may not be overwritten."""
        record = self._read_record(case, self.overwrite)
        record.check_overwrite_allowed(expected_files, self.overwrite)
        if self.overwrite or not (existing_files := record.list_existing_files()):
            return False
        if record.provenance.get("scan") != scan:
            reason = "is from another scan of that name, or from an earlier state of this one"
            raise make_output_exists_error(self.path / existing_files[0], reason)
        return set(expected_files) <= set(existing_files)

    def commit(
        self, case: str, scan: str, files: Mapping[str, Path], review: object = None
    ) -> None:
        """Move ``files`` into the directory, and delete unmodified superseded outputs."""
        record = self._read_record(case, self.overwrite)
        record.check_overwrite_allowed(files, self.overwrite)
        # Delete all superseded results now, so that a failure cannot leave two models' results.
        while self._superseded:
            self._superseded[-1].remove_unmodified(self._superseded[-1].digests)
            self._superseded.pop()
        provenance = {"recipe": self.recipe, "scan": scan}
        is_same = provenance.items() <= record.provenance.items()
        record.commit(files, provenance | {"review": review}, record.digests if is_same else ())

    def read_reviews(self) -> dict[str, Any]:
        """Return the review of each case with results. It is ``None`` for an earlier release."""
        records = {
            name: self._read_record(name, overwrite=True) for name in self._list_recorded_cases()
        }
        return {
            name: r.provenance.get("review")
            for name, r in records.items()
            if r.list_existing_files()
        }

    def _list_recorded_cases(self) -> list[str]:
        return [path.stem for path in sorted((self.path / MANIFEST_DIRECTORY).glob("*.json"))]

    def _read_record(self, case: str, overwrite: bool) -> OutputRecord:
        return OutputRecord.read(
            self.path, self.path / MANIFEST_DIRECTORY / f"{case}.json", overwrite
        )

    def _check_single_recipe(self, cases: set[str]) -> None:
        names = self._list_recorded_cases()
        records = {
            name: self._read_record(name, self.overwrite and name in cases) for name in names
        }
        other_records = {
            name: record
            for name, record in records.items()
            if record.provenance.get("recipe") != self.recipe and record.list_existing_files()
        }
        self._superseded = list(other_records.values())
        conflicting_cases = set(other_records)
        if (self.path / _NNUNET_ARGUMENTS_FILE).exists():
            conflicting_cases |= set(
                map(get_image_stem, filter(is_image_file, self.path.iterdir()))
            ) - set(records)
        if remaining := sorted(conflicting_cases - cases):
            raise SunetppError(
                f"{self.path} holds results that were made with other models or options, for "
                f"{len(remaining)} case(s) that this command would not replace, such as "
                f"{remaining[0]}. Choose another -o, or predict all of the folder's cases with "
                "--overwrite."
            )
        if conflicting_cases and not self.overwrite:
            raise SunetppError(
                f"{self.path} holds results that were made with other models or options. Choose "
                f"another -o, or add --overwrite to replace them."
            )
