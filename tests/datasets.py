"""Writes and prepares synthetic raw data sets."""

import json
import os
import pkgutil
import shutil
from contextlib import contextmanager
from multiprocessing.context import SpawnContext
from multiprocessing.pool import ThreadPool
from pathlib import Path
from unittest.mock import patch

import numpy as np
import SimpleITK as sitk
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import (
    DatasetFingerprintExtractor,
)
from nnunetv2.experiment_planning.plan_and_preprocess_api import (
    plan_experiments,
)
from nnunetv2.paths import nnUNet_preprocessed, nnUNet_raw
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from nnunet_sunetpp.experiments.crossval.nnunet_commands import find_entry_point
from nnunet_sunetpp.nnunet_compat import build_sampling_store
from nnunet_sunetpp.storage.annotations import mask_unannotated, record_annotations

DEPTHS = (6, 1, 2, 7, 5, 6, 4, 6, 5, 6)


def get_raw_directory(name):
    return Path(nnUNet_raw, name)


def get_preprocessed_directory(name):
    return Path(nnUNet_preprocessed, name)


def parse_dataset_id(name):
    return int(name[7:10])


def read_json(path):
    return json.loads(Path(path).read_text())


def read_array(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def write_dataset(name, cases, channels, labels, slice_mm=2.5, **dataset_json):
    for index, (images, mask) in enumerate(cases):
        files = {f"imagesTr/case_{index}_{c:04}": image for c, image in enumerate(images)}
        for stem, array in (files | {f"labelsTr/case_{index}": mask}).items():
            path = get_raw_directory(name) / f"{stem}.nii.gz"
            path.parent.mkdir(parents=True, exist_ok=True)
            image = sitk.GetImageFromArray(array)
            image.SetSpacing((1.0, 1.0, slice_mm))
            sitk.WriteImage(image, path)
    dataset_json |= {"channel_names": dict(enumerate(channels)), "labels": labels}
    dataset_json |= {"numTraining": len(cases), "file_ending": ".nii.gz"}
    (get_raw_directory(name) / "dataset.json").write_text(json.dumps(dataset_json))
    return name


def write_organs(name, labels=None, **dataset_json):
    """Two channels, two bright boxes and a zero border, so that nnU-Net crops and masks."""
    labels = labels or {"background": 0, "liver": 1, "spleen": 2}
    rng = np.random.default_rng(0)
    cases = []
    for depth in DEPTHS:
        mask = np.zeros((depth, 36, 30), np.uint8)
        row = rng.integers(8, 12)
        mask[depth // 3 :, row : row + 7, 7:13] = 1
        mask[depth // 3 :, row + 8 : row + 14, 15:22] = 2
        images = np.zeros((2, *mask.shape), np.float32)
        inside = (slice(None), slice(None), slice(6, 30), slice(5, 25))
        clean = np.stack([100 + 80 * (mask == 1), 100 + 80 * (mask == 2)])
        images[inside] = rng.normal(clean, 5)[inside]
        if "ignore" in labels:
            mask[:, 27:30, 5:25] = labels["ignore"]
        cases.append((images, mask))
    return write_dataset(name, cases, ["T1", "T2"], labels, **dataset_json)


def keep_annotations(name, annotated):
    """Make each case of ``annotated`` partial, with the label names that it maps to."""
    raw = get_raw_directory(name)
    dataset_json = read_json(raw / "dataset.json")
    for case, names in annotated.items():
        source = sitk.ReadImage(path := raw / f"labelsTr/{case}.nii.gz")
        images = map(read_array, raw.glob(f"imagesTr/{case}_????.nii.gz"))
        mask = mask_unannotated(read_array(path), images, dataset_json["labels"], names)
        (result := sitk.GetImageFromArray(mask)).CopyInformation(source)
        sitk.WriteImage(result, path)
    (raw / "dataset.json").write_text(json.dumps(record_annotations(dataset_json, annotated)))
    return name


def write_numbered(name):
    """Unnormalised, so that slice z of modality m holds 100 × m + z + 1 everywhere."""
    cases = []
    for depth in DEPTHS:
        slices = np.arange(1, depth + 1, dtype=np.float32)[:, None, None] * np.ones((16, 16), "f")
        mask = np.zeros(slices.shape, np.uint8)
        mask[0, 4:8, 4:8] = 1
        cases.append(([slices, slices + 100], mask))
    return write_dataset(name, cases, ["nonorm", "nonorm"], {"background": 0, "spot": 1})


@contextmanager
def use_fast_preprocessing():
    """Replace process pools by thread pools, since each process takes seconds to import torch.

    The fingerprint draws fewer samples, since its usual hundred million take ten seconds.
    """
    run = DatasetFingerprintExtractor.run

    def run_with_few_samples(extractor, **options):
        extractor.num_foreground_voxels_for_intensitystats = 10**5
        return run(extractor, **options)

    with (
        patch.object(SpawnContext, "Pool", lambda _, processes: ThreadPool(processes)),
        patch.object(DatasetFingerprintExtractor, "run", run_with_few_samples),
    ):
        yield


def run_in_process(command, arguments, variables, log_path=None):
    """Run nnU-Net's ``command`` in this process."""
    with (
        use_fast_preprocessing(),
        patch.dict(os.environ, variables),
        patch("sys.argv", [command, *map(str, arguments)]),
    ):
        pkgutil.resolve_name(":".join(find_entry_point(command)))()


def prepare_dataset(name, planner="ExperimentPlanner", configurations=("2d",), **options):
    """Plan and preprocess. Cases are preprocessed in this process, without workers."""
    if not (get_preprocessed_directory(name) / "dataset_fingerprint.json").exists():
        with use_fast_preprocessing():
            DatasetFingerprintExtractor(
                parse_dataset_id(name), num_processes=1, verbose=False
            ).run()
        shutil.copytree(
            get_raw_directory(name) / "labelsTr",
            get_preprocessed_directory(name) / "gt_segmentations",
        )
    with patch.dict(os.environ, nnUNet_n_proc_DA="1"):  # nnU-Net's planner rejects 0.
        plans_name = plan_experiments([parse_dataset_id(name)], planner, **options)
    plans = PlansManager(str(get_preprocessed_directory(name) / f"{plans_name}.json"))
    dataset_json = read_json(get_raw_directory(name) / "dataset.json")
    cases = get_filenames_of_train_images_and_targets(str(get_raw_directory(name)), dataset_json)
    for configuration in map(plans.get_configuration, configurations):
        directory = get_preprocessed_directory(name) / configuration.data_identifier
        if directory.exists():
            shutil.rmtree(directory)
        directory.mkdir()
        for case, files in cases.items():
            configuration.preprocessor_class(verbose=False).run_case_save(
                str(directory / case),
                files["images"],
                files["label"],
                plans,
                configuration,
                dataset_json,
            )
        build_sampling_store(directory, plans.get_label_manager(dataset_json))
    return name


def use_dataset_copy(name, directory, monkeypatch):
    """Point nnU-Net at a copy of the raw and the preprocessed data, which a test may modify."""
    for variable, source in (
        ("nnUNet_raw", get_raw_directory(name)),
        ("nnUNet_preprocessed", get_preprocessed_directory(name)),
    ):
        shutil.copytree(source, directory / variable / name)
        monkeypatch.setenv(variable, str(directory / variable))
