"""A data set's raw, preprocessed and results directories, and the files of its cases."""

import os
import re
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.volumes.files import IMAGE_EXTENSIONS
from nnunet_sunetpp.imaging.volumes.raster_files import RASTER_EXTENSIONS
from nnunet_sunetpp.storage.dataset_json import get_channel_names, read_dataset_json
from nnunet_sunetpp.storage.journal import check_journal_applied
from nnunet_sunetpp.storage.splits import SPLITS_FILE, Splits, read_splits
from nnunet_sunetpp.storage.versions import get_version_number
from nnunet_sunetpp.utils.installation import DIRECTORY_VARIABLES


@dataclass(frozen=True)
class CaseFiles:
    """``images`` is empty if the raw data is missing."""

    images: list[Path]
    mask: Path


@dataclass(frozen=True)
class Dataset:
    raw: Path
    preprocessed: Path
    results: Path

    @classmethod
    def from_name(cls, name: str) -> Self:
        """An unset variable gives a nonexistent directory, since training needs no raw data."""
        roots = (Path(os.environ.get(variable) or os.devnull) for variable in DIRECTORY_VARIABLES)
        return cls(*(root.absolute() / name for root in roots))

    @classmethod
    def find(cls, name_or_id: int | str) -> Self:
        """Return the data set ``name_or_id``, and check the paths that evaluation needs."""
        if unset := [variable for variable in DIRECTORY_VARIABLES if not os.environ.get(variable)]:
            raise SunetppError(f'{unset[0]} is not set. Type: export {unset[0]}="$HOME/{unset[0]}"')
        roots = [Path(os.environ[variable]).absolute() for variable in DIRECTORY_VARIABLES]
        text = str(name_or_id)
        prefix = f"Dataset{int(text):03}" if text.isdecimal() else text
        names = {
            directory.name
            for root in roots
            for directory in root.glob("Dataset[0-9][0-9][0-9]*")
            if directory.is_dir() and prefix in (directory.name, directory.name[:10])
        }
        if len(names) != 1:
            raise SunetppError(
                f"The ID {text} belongs to {' and '.join(sorted(names))}. Renumber one of them."
                if names
                else f"There is no data set {text} in {roots[0]}. Check the ID, or create the data "
                "set with sunetpp convert."
            )
        dataset = cls.from_name(names.pop())
        if not dataset.dataset_json_file.exists():
            raise SunetppError(f"{dataset.raw} has no dataset.json, which names the labels.")
        if dataset.file_extension not in IMAGE_EXTENSIONS:
            raise SunetppError(
                f"file_ending in {dataset.dataset_json_file} is "
                f"{dataset.file_extension!r}, expected one of {', '.join(IMAGE_EXTENSIONS)}."
            )
        return dataset

    @property
    def name(self) -> str:
        return self.raw.name

    @property
    def number(self) -> int:
        return int(self.name[7:10])

    @property
    def dataset_json_file(self) -> Path:
        """The raw dataset.json, or nnU-Net's preprocessed copy if the raw data is missing."""
        raw_path = self.raw / "dataset.json"
        return raw_path if raw_path.exists() else self.preprocessed / "dataset.json"

    @property
    def dataset_json(self) -> dict[str, Any]:
        return read_dataset_json(self.dataset_json_file)

    @property
    def version(self) -> int:
        return get_version_number(self.dataset_json)

    @property
    def file_extension(self) -> str:
        return self.dataset_json.get("file_ending", "")

    @property
    def mask_copies_directory(self) -> Path:
        return self.preprocessed / "gt_segmentations"

    @property
    def splits_file(self) -> Path:
        return self.preprocessed / SPLITS_FILE

    @property
    def splits(self) -> Splits:
        return read_splits(self.splits_file)

    def get_plans_path(self, plans_name: str) -> Path:
        return self.preprocessed / f"{plans_name}.json"

    def list_mask_copies(self) -> dict[str, Path]:
        """Return the masks that nnU-Net copied during preprocessing, by case."""
        return self._list_masks(self.mask_copies_directory)

    def list_training_files(self) -> dict[str, CaseFiles]:
        check_journal_applied(self.raw)
        dataset_json = self.dataset_json
        if "dataset" in dataset_json and self.raw.exists():
            # Imported lazily, since importing nnU-Net takes seconds.
            from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

            file_names = get_filenames_of_train_images_and_targets(
                str(self.raw), deepcopy(dataset_json)
            )
            return {
                c: CaseFiles([*map(Path, f["images"])], Path(f["label"]))
                for c, f in file_names.items()
            }
        # nnU-Net's listing starts twelve processes, and its time is quadratic in the case count.
        file_extension = self.file_extension
        pattern = re.compile(rf"(.+)_\d{{4}}{re.escape(file_extension)}")
        matches = (pattern.fullmatch(path.name) for path in self.raw.glob("imagesTr/[!.]*"))
        if cases := sorted({match[1] for match in matches if match}):
            return self._collect_case_files(self.raw, "Tr", cases)
        masks = self._list_masks(self.raw / "labelsTr") or self.list_mask_copies()
        return {case: CaseFiles([], mask) for case, mask in masks.items()}

    def list_test_files(self) -> dict[str, CaseFiles]:
        return self.list_labelled_files(self.raw, "Ts")

    def list_labelled_files(self, root: Path, split_suffix: str) -> dict[str, CaseFiles]:
        """Return the cases with a mask under ``root``, which has this data set's layout."""
        return self._collect_case_files(
            root, split_suffix, list(self._list_masks(root / f"labels{split_suffix}"))
        )

    def _list_masks(self, directory: Path) -> dict[str, Path]:
        file_extension = self.file_extension
        return {
            p.name.removesuffix(file_extension): p
            for p in sorted(directory.glob(f"[!.]*{file_extension}"))
        }

    def _collect_case_files(
        self, root: Path, split_suffix: str, cases: list[str]
    ) -> dict[str, CaseFiles]:
        file_extension, channels = (
            self.file_extension,
            range(len(get_channel_names(self.dataset_json))),
        )
        case_files = {}
        for case in cases:
            images = [
                root / f"images{split_suffix}" / f"{case}_{c:04}{file_extension}" for c in channels
            ]
            mask = root / f"labels{split_suffix}" / (case + file_extension)
            if (
                file_extension in RASTER_EXTENSIONS
            ):  # One colour image holds three or four channels.
                images = [images[0], *filter(Path.exists, images[1:])]
            if missing := [path for path in (*images, mask) if not path.exists()]:
                raise SunetppError(
                    f"The case {case} is incomplete, since {missing[0]} does not exist. Add that "
                    f"file, or remove the case's other files too. A 4D image must be split into "
                    f"one file for each channel."
                )
            case_files[case] = CaseFiles(images, mask)
        return case_files

    def get_environment(self) -> dict[str, str]:
        """Return nnU-Net's environment variables as absolute paths, for child processes."""
        directories = (self.raw, self.preprocessed, self.results)
        return {
            name: str(f.parent) for name, f in zip(DIRECTORY_VARIABLES, directories, strict=True)
        }
