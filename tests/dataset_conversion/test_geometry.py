import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from nnunet_sunetpp.dataset_conversion import Options, convert
from tests.dataset_conversion import sources


@settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture],
    max_examples=2 * settings.default.max_examples,
)
@given(seed=st.integers(0, 2**32 - 1), form=st.sampled_from(["dicom", ".nii.gz", ".nrrd", ".mha"]))
def test_convert_with_random_geometry_preserves_voxel_position(raw, seed, form):
    rng = np.random.default_rng(seed)
    # A left-handed direction is a reversed slice order.
    direction = Rotation.random(random_state=rng).as_matrix() * (1, 1, rng.choice([-1, 1]))
    shape = rng.integers(2, 9, 3)
    z, y, x = map(int, rng.integers(shape))
    mask = np.zeros(shape, np.int16)
    mask[z, y, x] = 1
    volume = sources.make_itk_image(
        mask * 500, rng.uniform(0.4, 6, 3), rng.uniform(-300, 300, 3), direction
    )
    with TemporaryDirectory() as directory:
        patient = Path(directory, "patient")
        if form == "dicom":
            series = sources.make_dicom_slices(volume)
            outline = sources.make_rectangle(z, slice(y, y + 1), slice(x, x + 1))
            series.append(sources.make_rtstruct(volume, series, {"spot": [outline]}))
            sources.save_dicom([series[i] for i in rng.permutation(len(series))], patient)
        else:
            sources.write_volume_patient(patient, mask, volume, form)
        unused_id = len(list(raw.glob("Dataset*/"))) + 1
        dataset = convert("pelvic", directory, unused_id, Options(labels={"spot": ["spot"]})).folder
    for name in ("imagesTr/pelvic_001_0000.nii.gz", "labelsTr/pelvic_001.nii.gz"):
        result = sitk.ReadImage(dataset / name)
        (index,) = np.argwhere(sitk.GetArrayFromImage(result).T).tolist()
        np.testing.assert_allclose(
            result.TransformIndexToPhysicalPoint(index),
            volume.TransformIndexToPhysicalPoint((x, y, z)),
            atol=1e-2,
        )


def test_importing_dataset_conversion_does_not_import_torch():
    program = "import sys, nnunet_sunetpp.dataset_conversion; sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", program]) == 0
