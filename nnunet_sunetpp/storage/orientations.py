"""Selects the nnU-Net reader that gives all training cases the same array orientation."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.alignment import has_same_voxels
from nnunet_sunetpp.imaging.volumes.files import is_volume_file, read_header_grid
from nnunet_sunetpp.imaging.volumes.reader_views import read_reader_view
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.dataset_json import should_keep_orientations

_REORIENTING_SUFFIX = "WithReorient"
_BASE_READERS = ("SimpleITKIO", "NibabelIO")


@dataclass(frozen=True)
class OrientationSurvey:
    """The header orientations of the training files, according to ``base_reader``.

    ``file_counts`` has the number of files in each orientation. It excludes ``misplaced_files``,
    which are masks and channels whose headers disagree with the first channel on the position.
    Such a file matches its image only as stored, so reorientation would misalign it.
    """

    base_reader: str
    file_counts: Counter[str]
    misplaced_files: list[Path]

    @classmethod
    def read(cls, dataset: Dataset, reader_name: str) -> Self:
        """The survey is empty for other readers than nnU-Net's, and for files that are not 3D."""
        survey = cls(reader_name.removesuffix(_REORIENTING_SUFFIX), Counter(), [])
        if survey.base_reader not in _BASE_READERS:
            return survey
        for files in dataset.list_training_files().values():
            paths = [path for path in (*files.images, files.mask) if is_volume_file(path)]
            views = {path: read_reader_view(path, survey.base_reader) for path in paths}
            codes = {path: view.orientation for path, view in views.items() if view}
            for path, code in codes.items():
                if code == codes.get(paths[0], code) or has_same_voxels(
                    read_header_grid(paths[0]), read_header_grid(path)
                ):
                    survey.file_counts[code] += 1
                else:
                    survey.misplaced_files.append(path)
        if should_keep_orientations(dataset.dataset_json):
            survey.file_counts.clear()
        return survey

    def describe_problem(self, reader_name: str) -> str:
        """Describe why the reader ``reader_name`` is unsuitable, or return an empty string."""
        if reader_name.endswith(_REORIENTING_SUFFIX):
            return "".join(
                f"{reader_name} would misalign {path}, whose header gives another orientation and "
                f"position than the first channel of its case"
                for path in self.misplaced_files[:1]
            )
        if len(self.file_counts) < 2:
            return ""
        listed = ", ".join(f"{code}: {count}" for code, count in sorted(self.file_counts.items()))
        return f"the files have mixed orientations ({listed}), and {reader_name} does not reorient"

    def select_reader(self, default_reader: str) -> str:
        """``default_reader`` if it is suitable, or else its counterpart."""
        reorienting_reader = self.base_reader + _REORIENTING_SUFFIX
        for name in (default_reader, self.base_reader, reorienting_reader):
            if not self.describe_problem(name):
                return name
        raise SunetppError(
            f"The cases cannot be read in one orientation: "
            f"{self.describe_problem(self.base_reader)}, but "
            f"{self.describe_problem(reorienting_reader)}. Save that file with the geometry of "
            f"its first channel."
        )


def validate_reader(dataset: Dataset, reader_name: str) -> None:
    """Raise an error if ``reader_name``, from the plans or dataset.json, is unsuitable."""
    survey = OrientationSurvey.read(dataset, reader_name)
    if problem := survey.describe_problem(reader_name):
        alternative = (
            ' To train on the arrays as they are stored, add "sunetpp": {"keep_orientations": true}'
            " instead."
        ) * (reader_name == survey.base_reader)
        raise SunetppError(
            f"{dataset.name} cannot be trained on: {problem}. Set "
            f'"overwrite_image_reader_writer": "{survey.select_reader(reader_name)}" in '
            f"{dataset.dataset_json_file}.{alternative} After a change of the reader, plan and "
            f"preprocess again: sunetpp crossval {dataset.number} --replace --prepare-only"
        )
