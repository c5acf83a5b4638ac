"""The tuned model on a 3D configuration, where one 2D network serves all three planes."""

import shutil

import numpy as np
import pytest
import torch

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.compare.comparison import build_comparison
from nnunet_sunetpp.experiments.crossval import crossval
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.packing import pack
from nnunet_sunetpp.inference.predict import predict
from nnunet_sunetpp.networks import SUNetPP
from nnunet_sunetpp.networks.planes import average_over_planes
from nnunet_sunetpp.nnunet_compat import IS_NNUNET_2_8
from nnunet_sunetpp.slice_stacking import stack_slices
from tests import datasets, running

TUNED = "SUNetPPTunedTrainer"
SMALL_NETWORK = {"depth": 2, "encoder_pretrained": False, "precision": "float32"}


@pytest.fixture(scope="module")
def isotropic():
    """A bright synthetic box, in volumes whose three edges differ."""
    generator, cases = np.random.default_rng(0), []
    for index in range(5):
        mask = np.zeros((10 + index, 20, 14), np.uint8)
        mask[2:7, 4 + index : 13 + index, 5:11] = 1
        cases.append((generator.normal(100 + 80 * mask, 5)[None].astype(np.float32), mask))
    labels = {"background": 0, "gland": 1}
    name = datasets.write_dataset("Dataset792_Isotropic", cases, ["T1"], labels, slice_mm=1.0)
    return datasets.prepare_dataset(name, configurations=["3d_fullres"])


def test_average_over_planes_returns_each_voxel_to_its_position():
    patch = torch.randn(2, 3, 5, 8, 7)
    torch.testing.assert_close(average_over_planes(lambda x: x[:, 1::3], 3, patch), patch)


def test_network_on_a_cube_averages_the_logits_of_its_stacked_planes():
    network, cube = SUNetPP(2, 3, slices=3, width=4, depth=2).eval(), torch.randn(2, 6, 6, 6)
    expected = 0
    for axis in (1, 2, 3):
        stacks = torch.from_numpy(stack_slices(cube.swapaxes(1, axis).numpy(), 3))
        expected += network(stacks.swapaxes(0, 1)).swapaxes(0, 1).swapaxes(1, axis) / 3
    torch.testing.assert_close(network(cube[None])[0], expected)
    with torch.inference_mode():  # As in nnU-Net's predictor with nnUNet_compile=true
        compiled = torch.compile(network, backend="eager")
        torch.testing.assert_close(compiled(cube[None])[0], expected)


def test_every_predictor_gives_the_validation_mask(isotropic, results, tmp_path):
    settings = SMALL_NETWORK | {"iterations": 30, "learning_rate": 0.03}
    run = running.train_model(isotropic, TUNED, configuration="3d_fullres", **settings)
    run.perform_actual_validation()
    (case,), model = run.do_split()[1], run.output_folder_base
    raw = datasets.get_raw_directory(isotropic)
    scan, file_name = raw / f"imagesTr/{case}_0000.nii.gz", f"{case}.nii.gz"
    expected = datasets.read_array(run.fold_files.validation / file_name)
    reference = datasets.read_array(raw / "labelsTr" / file_name)
    assert np.count_nonzero(expected != reference) < 0.1 * reference.sum()

    pack(model, packed := tmp_path / "model.sunetpp")
    for name, source in {"directory": model, "packed": packed}.items():
        predict(source, scan, tmp_path / name, Options(device="cpu"))
    pack(model, quantized := tmp_path / "int8.sunetpp", int8=True)
    (result,) = predict(quantized, scan, tmp_path / "int8", Options())
    assert (
        np.count_nonzero(datasets.read_array(result.files[0]) != expected) < 0.02 * expected.sum()
    )
    (inputs := tmp_path / "inputs").mkdir()
    shutil.copy(scan, inputs)
    commands = ["nnUNetv2_predict", *([] if IS_NNUNET_2_8 else ["nnUNetv2_predict_streaming"])]
    for command in commands:
        arguments = ["-i", inputs, "-o", tmp_path / command, "-d", isotropic, "-c", "3d_fullres"]
        arguments += ["-f", 0, "-tr", TUNED, "-device", "cpu", "-npp", 0, "-nps", 0]
        datasets.run_in_process(command, arguments, {})
    for name in ("directory", "packed", *commands):
        assert np.count_nonzero(datasets.read_array(tmp_path / name / file_name) != expected) <= 2


def test_resumed_run_equals_an_uninterrupted_one(isotropic, results):
    options = SMALL_NETWORK | {"configuration": "3d_fullres", "epochs": 2}
    expected = running.load_checkpoint(running.train_model(isotropic, TUNED, **options))
    shutil.rmtree(results / isotropic)
    interrupted = running.build_trainer(isotropic, TUNED, **options)
    interrupted.on_train_start()
    interrupted._run_epoch()
    resumed = running.train_model(
        isotropic, TUNED, configuration="3d_fullres", resume=True, epochs=2
    )
    running.assert_same_weights(running.load_checkpoint(resumed), expected)


def test_crossval_reports_the_planes_and_the_2d_batch(isotropic, results):
    settings = SMALL_NETWORK | {"epochs": 1, "iterations": 2, "batch_size": 6, "width": 4}
    outcome = crossval(isotropic, ["sunetpp-tuned-3d"], folds=[0], settings=settings, device="cpu")
    assert (outcome.models, outcome.failures) == (["sunetpp-tuned-3d"], {})
    (run,) = build_comparison(isotropic, folds=[0]).runs
    metadata = run.folds[0].metadata
    assert (metadata["slices"], metadata["batch"]) == ("3 in each of three planes", "6")


def test_thick_slices_are_refused_with_the_2d_command(organs, results):
    with pytest.raises(SunetppError, match=rf"2.5×1×1 mm.*2d FOLD -tr {TUNED}"):
        running.build_trainer(organs, TUNED, configuration="3d_fullres")
