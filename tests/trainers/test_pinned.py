"""Seeded runs whose losses and masks must stay as they are, whatever is reorganised."""

import numpy as np
import pytest

from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.predict import predict
from nnunet_sunetpp.nnunet_compat import IS_NNUNET_2_8
from tests import datasets, running

# The mean loss of each epoch, and the voxel count of each label in one predicted mask
EXPECTED = {
    "BaselineTrainer": ([0.013, -0.701], [6162, 159, 159]),
    "SUNetPPTrainer": ([0.4967, 0.1322], [6307, 0, 173]),
    "MFPNetTrainer": ([0.4321, -0.1625], [6240, 240, 0]),
    "SUNetPPSmallLesionTrainer": ([0.5102, 0.1586], [6307, 0, 173]),
    "SUNetPPPaperTrainer": ([1.4327, 0.7524], [6035, 231, 214]),
    "MFPNetPaperTrainer": ([1.3552, 0.7148], [6183, 278, 19]),
    "UNet3PlusTrainer": ([0.4908, -0.1603], [5882, 270, 328]),
    "BaselineTunedTrainer": ([-0.2638, -0.4881], [6086, 194, 200]),
    "MFPNetTunedTrainer": ([0.9738, 0.2976], [6197, 226, 57]),
    "SUNetPPTunedTrainer": ([0.513, -0.2136], [5942, 217, 321]),
}
if not IS_NNUNET_2_8:  # 2.9 reads the scans in RAS, and places foreground patches differently.
    EXPECTED = {
        "BaselineTrainer": ([0.0378, -0.6955], [6159, 162, 159]),
        "SUNetPPPaperTrainer": ([1.4223, 0.7398], [6051, 210, 219]),
        "SUNetPPTunedTrainer": ([0.329, -0.2713], [6006, 249, 225]),
    }
# With their default learning rates, these networks would still predict only background.
_MFPNET_SETTINGS = {"learning_rate": 0.05, "depth": 2, "iterations": 24}
SETTINGS = {
    "MFPNetTrainer": _MFPNET_SETTINGS,
    "SUNetPPPaperTrainer": {"learning_rate": 0.02, "depth": 2},
    "MFPNetPaperTrainer": _MFPNET_SETTINGS | {"wide_branches": False},
    "BaselineTunedTrainer": {"width": None},
    "MFPNetTunedTrainer": _MFPNET_SETTINGS,
    "SUNetPPTunedTrainer": {"learning_rate": 0.03, "depth": 3, "encoder_pretrained": False},
}


@pytest.mark.parametrize("trainer_name", EXPECTED)
def test_seeded_training_gives_pinned_losses_and_mask(organs, results, tmp_path, trainer_name):
    settings = {"epochs": 2, "iterations": 12} | SETTINGS.get(trainer_name, {})
    settings |= {"device_resident": False} if "Tuned" in trainer_name else {}
    trainer = running.train_model(organs, trainer_name, precision="float32", **settings)
    scan = sorted(datasets.get_raw_directory(organs).glob("imagesTr/case_0_*"))
    (result,) = predict(trainer.output_folder_base, scan, tmp_path / "masks", Options(device="cpu"))
    losses = running.load_checkpoint(trainer)["logging"]["train_losses"]
    voxel_counts = np.bincount(datasets.read_array(result.files[0]).ravel(), minlength=3)
    expected_losses, expected_voxel_counts = EXPECTED[trainer_name]
    # Another processor rounds differently.
    assert losses == pytest.approx(expected_losses, abs=0.01)
    assert voxel_counts == pytest.approx(expected_voxel_counts, abs=20)
