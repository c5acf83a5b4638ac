"""Packing a model into one file, and predicting from that file without torch."""

import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import weakref
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pydicom
import pytest
import SimpleITK as sitk
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from nnunetv2.postprocessing.remove_connected_components import (
    remove_all_but_largest_component_from_segmentation as nnunet_rule,
)

from nnunet_sunetpp import Predictor, SunetppError, info, pack, predict
from nnunet_sunetpp.cli import main
from nnunet_sunetpp.inference import packing
from nnunet_sunetpp.inference.engine import runner
from nnunet_sunetpp.inference.engine.onnx_runtime import OnnxNetwork
from nnunet_sunetpp.inference.engine.preprocessing import LazyImage
from nnunet_sunetpp.inference.engine.runtime import Runtime
from nnunet_sunetpp.inference.ensemble import Ensemble
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.packing import graphs, int8_change, layers, quantization
from nnunet_sunetpp.networks import MFPNet, SUNetPP
from nnunet_sunetpp.storage import packed as packed_format
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.packed import PackedFile, get_graph_name, write_packed
from nnunet_sunetpp.utils.atomic import write_json
from tests import datasets
from tests.dataset_conversion import sources
from tests.dataset_conversion.sources import read_lps_voxels
from tests.inference.phantom import compute_dice, make_phantom
from tests.markers import mark_slow

LIGHT = {"upsampling": "nearest", "skips": "add", "nested": False}
# It stops before ONNX Runtime could load with its telemetry on, so even a failure sends nothing.
LIGHT_PROGRAM = """
import os, sys
from importlib.metadata import packages_distributions

libraries = {name.lower() for name in sys.argv.pop(1).split()} | {"nnunet-sunetpp"}
absent = {m for m, owners in packages_distributions().items() if owners[0].lower() not in libraries}

class LightInstall:
    def find_spec(self, name, *_):
        if name == "onnxruntime" and os.environ["ORT_DISABLE_TELEMETRY"] != "1":
            os._exit(7)
        if name in absent - set(sys.stdlib_module_names) - {"nnunet_sunetpp", "cc3d"}:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, LightInstall())
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(8))
from nnunet_sunetpp.cli import main
status = main()
assert "onnxruntime" in sys.modules and not {"torch", "nnunetv2", "scipy"} & sys.modules.keys()
if os.path.isdir("/proc/self/fd"):
    assert not [f for f in os.scandir("/proc/self/fd") if "socket" in os.path.realpath(f)]
sys.exit(status)
"""
# Transitive dependencies of the light install
TRANSITIVE_LIBRARIES = "pyjpegls typing_extensions importlib_resources"
LIBRARY_LIST = Path(__file__).parents[2] / "light/libraries.txt"
LIGHT_LIBRARIES = f"{LIBRARY_LIST.read_text(encoding='utf-8')} {TRANSITIVE_LIBRARIES}"


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    """A model directory with private data in every field that can contain it."""
    directory = shutil.copytree(model, tmp_path_factory.mktemp("Secret_ward") / "model")
    dataset_json, plans = (
        datasets.read_json(directory / f"{n}.json") for n in ("dataset", "plans")
    )
    fields = {"patients": {"case_0": "Secret^Jane"}, "modality": "MR Secret"}
    write_json(
        directory / "dataset.json", dataset_json | {"description": "Secret", "sunetpp": fields}
    )
    encoder = {"name": "/Secret/resnet18.a1_in1k", "licence": "Apache-2.0", "file": "/Secret"}
    plans["configurations"]["2d"] |= {"pretrained_encoder": encoder, "data_identifier": "Secret"}
    write_json(directory / "plans.json", plans | {"note": "Secret"})
    for fold, score in enumerate((0.5, 0.7)):
        (validation := directory / f"fold_{fold}/validation").mkdir(exist_ok=True)
        name = datasets.read_json(
            datasets.get_preprocessed_directory("Dataset831_Sides") / "splits_final.json"
        )
        (mask := validation / f"{name[fold]['val'][0]}.nii.gz").touch()
        metrics = {"1": {"Dice": score, "n_ref": 9}, "2": {"Dice": 0, "n_ref": 0}}
        case = {"prediction_file": str(mask), "metrics": metrics}
        write_json(validation / "summary.json", {"metric_per_case": [case]})
    return directory


@pytest.fixture(scope="module")
def file(original):
    return pack(original, original.parent / "kidneys.sunetpp").path


def write_modified_copy(file, path, graph=None, **changes):
    """Write a copy with a valid checksum, and ``changes`` applied to its first model."""
    opened = PackedFile.open(file)
    member, parts = replace(opened.manifest.members[0], **changes), {}
    for fold in "01":
        parts[get_graph_name(0, fold)] = part = path.with_name(fold)
        part.write_bytes(graph or opened.get_models()[0].read_graph(fold))
    write_packed(path, replace(opened.manifest, members=[member]), parts)
    return path


def test_packed_model_matches_original_masks_and_probabilities(original, file):
    image = make_phantom(depth=9)[0]
    image.SetSpacing((0.9, 1.2, 3.0))
    (expected, expected_maps), (actual, maps) = (
        Predictor(item, precision="float32").predict(image, probabilities=True)
        for item in (original, file)
    )
    assert set(np.unique(read_lps_voxels(expected))) == {0, 1, 2}
    assert np.array_equal(read_lps_voxels(actual), read_lps_voxels(expected))
    for name, item in maps.items():
        np.testing.assert_allclose(
            read_lps_voxels(item), read_lps_voxels(expected_maps[name]), atol=1e-4
        )


def test_pack_writes_standard_graphs_without_private_data(original, file):
    content = file.read_bytes()
    private = ["Secret", "case_", "Dataset831", str(original.parent), sys.prefix, "site-packages"]
    private += [f'"{socket.gethostname()}', "torch._utils", "numpy.core", "numpy._core", ".pkl"]
    assert [word for word in private if word.encode() in content] == []
    with zipfile.ZipFile(file) as archive:
        first, *others = archive.namelist()
        assert json.loads(archive.read(first))["format"] == 1
        assert others == ["model_0/fold_0.onnx", "model_0/fold_1.onnx"]
        graph = onnx.load_from_string(archive.read(others[0]))
    onnx.checker.check_model(graph, full_check=True)
    assert {(node.domain, node.doc_string) for node in graph.graph.node} == {("", "")}


def test_info_prints_labels_profile_and_scores(file, capsys):
    assert main(["info", str(file)]) == 0
    text = capsys.readouterr().out
    for fact in (
        *("1 kidney_left, 2 kidney_right", "T2. Modality: MR", "Slice spacing: 3 to 3 mm"),
        *("Intensities of T2 within the labels: 1", "resnet18.a1_in1k. Licence: Apache-2.0"),
        *("kidney_left: mean Dice 0.600 in 2 cases", "nnunetv2 2.8", "Orientation: ARS"),
    ):
        assert fact in text
    assert info(file).models[0]["cross_validation"] == {"kidney_left": {"dice": 0.6, "cases": 2}}


def test_predict_in_light_install_writes_all_outputs_without_telemetry(file, tmp_path):
    image, expected = make_phantom()
    sources.save_dicom(sources.make_dicom_slices(image), tmp_path / "P1")
    (home := tmp_path / "home").mkdir()
    variables = {k: v for k, v in os.environ.items() if not k.startswith("XDG_")}
    command = [sys.executable, "-c", LIGHT_PROGRAM, LIGHT_LIBRARIES, "predict"]
    command += ["-m", file, "-i", "P1", "-o", "out", "--format", "nifti", "rtstruct", "seg"]
    command += ["--findings", "--overlay", "--probabilities", "--keep-largest", "1"]
    process = subprocess.run(
        command,
        cwd=tmp_path,
        env=variables | {"HOME": str(home), "ORT_DISABLE_TELEMETRY": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert not list(home.iterdir())  # Telemetry would keep a device identifier there.
    out = tmp_path / "out"
    mask = read_lps_voxels(out / "P1.nii.gz")
    assert compute_dice(mask == 1, read_lps_voxels(expected) == 1) > 0.8
    assert pydicom.dcmread(out / "P1.seg.dcm").pixel_array.sum() == np.count_nonzero(mask)
    assert "kidney_left" in (out / "P1.findings.csv").read_text()
    assert "P1" in (out / "review.csv").read_text()


def test_info_rejects_modified_truncated_or_extended_file(file, tmp_path):
    content, copy = file.read_bytes(), tmp_path / "copy.sunetpp"
    offsets = [*range(0, 60, 5), *range(60, len(content), len(content) // 20), *range(-300, 0, 7)]
    for offset in offsets:
        changed = bytearray(content)
        changed[offset] ^= 1
        for broken in (changed, content[:offset], content + b"\0"):
            copy.write_bytes(broken)
            with pytest.raises(SunetppError, match=r"damaged|too large"):
                info(copy)


def test_predictor_rejects_newer_oversized_or_invalid_packed_file(file, tmp_path, monkeypatch):
    other = tmp_path / "other.sunetpp"
    for manifest, message in (('{"format": 2}', "newer release"), (" " * 2**23, "too large")):
        with zipfile.ZipFile(other, "w") as archive:
            archive.writestr("manifest.json", manifest)
        with pytest.raises(SunetppError, match=message):
            Predictor(other)
    other.write_bytes(pickle.dumps(print))
    for path, message in ((other, "not a packed model"), (tmp_path / "no.sunetpp", "Cannot read")):
        with pytest.raises(SunetppError, match=message):
            Predictor(path)
    huge = replace(PackedFile.open(file).manifest.members[0].processing, patch_size=[2**16] * 2)
    wrong = {"processing": huge, "mirror_axes": [5], "trainer_name": 1, "folds": ["0", "0"]}
    for changes in (*({key: value} for key, value in wrong.items()), {"graph": b"no graph"}):
        with pytest.raises(SunetppError, match="damaged"):
            Predictor(write_modified_copy(file, other, **changes))
    monkeypatch.setattr(packed_format, "MAX_FILE_BYTES", 1000)
    with pytest.raises(SunetppError, match="too large"):
        info(file)


def test_predictor_rejects_graph_with_external_data(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = onnx.load_from_string(PackedFile.open(file).get_models()[0].read_graph("0"))
    onnx.save(graph, "graph.onnx", save_as_external_data=True, location="weights")
    with pytest.raises(SunetppError, match="does not load"):
        Predictor(
            write_modified_copy(
                file, tmp_path / "a.sunetpp", (tmp_path / "graph.onnx").read_bytes()
            )
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "cuda"}, "CPU"), ({"precision": "bfloat16"}, "float32"), ({"folds": [4]}, "0, 1")],
)
def test_predictor_rejects_options_unsupported_by_packed_model(file, options, message):
    with pytest.raises(SunetppError, match=message):
        Predictor(file, **options)


def test_pack_without_raw_data_stores_postprocessing(original, tmp_path, monkeypatch):
    monkeypatch.delenv("nnUNet_raw")
    rules = tmp_path / "postprocessing.pkl"
    rules.write_bytes(pickle.dumps(([nnunet_rule], [{"labels_or_regions": [np.int64(1), 2]}])))
    packed = pack(original, tmp_path / "a.sunetpp", folds=[0], postprocessing=rules, threshold=0.3)
    image = make_phantom()[0]
    image[3:9, 8:, 5:6] = 100  # So that one of the two organs is the smaller
    fields = {"folds": [0], "precision": "float32", "threshold": 0.3}
    plain = read_lps_voxels(Predictor(original, **fields).predict(image))
    actual = read_lps_voxels(Predictor(packed.path).predict(image))
    assert np.array_equal(actual, nnunet_rule(plain, [1, 2]))
    assert 0 < np.count_nonzero(actual) < np.count_nonzero(plain)
    with pytest.raises(SunetppError, match="--overwrite"):
        pack(original, packed.path)
    with pytest.raises(SunetppError, match="needs the training scans"):
        pack(original, tmp_path / "b.sunetpp", int8=True)


def test_pack_fails_verification_for_wrong_graph_or_metadata(original, tmp_path, monkeypatch):
    describe = packing.build_member

    def change_spacing(*arguments):
        member = describe(*arguments)
        return replace(member, processing=replace(member.processing, spacing=[1.5, 1.5]))

    monkeypatch.setattr(packing, "build_member", change_spacing)
    with pytest.raises(SunetppError, match="does not give the original's masks"):
        pack(original, tmp_path / "a.sunetpp", folds=[0])
    monkeypatch.setattr(
        layers._SubpixelConv, "is_supported", lambda layer: layer.bias.add_(1).is_meta
    )
    with pytest.raises(SunetppError, match="other logits"):
        pack(original, tmp_path / "a.sunetpp", folds=[0])
    assert not list(tmp_path.iterdir())


def test_pack_int8_scores_held_out_cases_and_rejects_accuracy_loss(model, tmp_path, monkeypatch):
    read, mask_paths = int8_change.read_case, []
    monkeypatch.setattr(
        int8_change, "read_case", lambda f, c: mask_paths.append(f.mask) or read(f, c)
    )
    monkeypatch.setattr(int8_change, "MAX_DICE_LOSS", 0.02)  # Two small cases are a noisy sample.
    card = pack(model, tmp_path / "a.sunetpp", folds=[0], int8=True)
    split = datasets.read_json(
        datasets.get_preprocessed_directory("Dataset831_Sides") / "splits_final.json"
    )[0]
    assert [path.name.removesuffix(".nii.gz") for path in mask_paths] == split["train"] + split[
        "val"
    ]
    change = card.models[0]["int8_change"]
    assert change["cases"] == len(split["val"])
    assert all(min(label["dice"]) > 0.8 for label in change["labels"].values())
    assert "lesions found 2 to 2 of 2" in str(card)
    monkeypatch.setattr(quantization, "_MAX_WEIGHT", 0.51)
    with pytest.raises(SunetppError, match="int8 costs this model more"):
        pack(model, tmp_path / "b.sunetpp", folds=[0], int8=True)
    assert [path.name for path in tmp_path.iterdir()] == ["a.sunetpp"]


def test_measure_int8_change_counts_false_positives_in_partial_cases(model, tmp_path, monkeypatch):
    name, stored = "Dataset831_Sides", StoredModel.find(model)
    datasets.use_dataset_copy(name, tmp_path, monkeypatch)
    files = Dataset.from_name(name).list_training_files()["case_0"]
    source = sitk.ReadImage(files.mask)
    mask = sitk.GetArrayFromImage(source)
    mask.flat[np.flatnonzero(mask == 1)[::2]] = 0
    (halved := sitk.GetImageFromArray(mask)).CopyInformation(source)
    sitk.WriteImage(halved, files.mask)
    label = list(stored.dataset_json["labels"])[1]
    datasets.keep_annotations(name, {"case_0": [label]})
    change = int8_change.measure_int8_change(stored, stored, {"0": [files]}, Options(), None)
    assert list(change["labels"]) == [label]
    assert change["labels"][label]["dice"] == pytest.approx([2 / 3] * 2, abs=0.08)


def test_check_accuracy_loss_raises_only_beyond_the_dice_and_lesion_limits():
    def make_change(dice, detected_counts):
        return {
            "cases": 9,
            "labels": {"a": {"dice": dice, "found": detected_counts, "lesions": 200}},
        }

    int8_change.check_accuracy_loss(make_change([0.8, 0.7951], [100, 98]))
    for costly in (make_change([0.8, 0.7949], [100, 100]), make_change([0.8, 0.8], [100, 97])):
        with pytest.raises(SunetppError, match="int8 costs"):
            int8_change.check_accuracy_loss(costly)


@pytest.mark.parametrize("size", [(21, 18), *mark_slow(((32, 24),))])
@pytest.mark.parametrize("kind", [SUNetPP, MFPNet, partial(SUNetPP, encoder="resnet18", **LIGHT)])
def test_write_graph_and_quantize_preserve_logits_of_package_networks(
    kind, size, tmp_path, monkeypatch
):
    monkeypatch.setattr(layers, "_MIN_COMPOSED_SIZE", 4)
    torch.manual_seed(0)
    network, path = kind(1, 3, slices=3, width=8, depth=3), tmp_path / "graph.onnx"
    tiles = torch.randn(3, 1, 3, *size)
    with torch.no_grad():
        for _ in range(20):  # So that the batch norms have statistics of their own
            network(tiles[:, 0, :, :24, :24])
        expected = network.eval()(tiles[0]).numpy()
        graphs.write_graph(layers.prepare_for_export(network), tiles[1], path)
    np.testing.assert_allclose(
        OnnxNetwork(path.read_bytes())(tiles[0].numpy()), expected, atol=1e-4
    )
    quantization.quantize(path, tiles.numpy())
    error = OnnxNetwork(path.read_bytes())(tiles[0].numpy()) - expected
    assert 0 < error.std() < 0.15 * expected.std((2, 3)).mean()


def test_quantize_preserves_logits_of_3d_nnunet_network(tmp_path):
    torch.manual_seed(0)
    layout = (1, 2, [8, 16], torch.nn.Conv3d, 3, [1, 2], 2, 3, 2, True, torch.nn.InstanceNorm3d)
    network = PlainConvUNet(*layout, nonlin=torch.nn.LeakyReLU, nonlin_kwargs={}).eval()
    tiles, path = torch.randn(3, 1, 1, 8, 12, 10), tmp_path / "graph.onnx"
    graphs.write_graph(layers.prepare_for_export(network), tiles[1], path)
    quantization.quantize(path, tiles.numpy())
    expected = network(tiles[0]).detach().numpy()
    error = OnnxNetwork(path.read_bytes())(tiles[0].numpy()) - expected
    assert 0 < error.std() < 0.1 * expected.std((2, 3, 4)).mean()


def test_predict_processes_large_scans_lazily_and_sequentially(file, tmp_path, monkeypatch):
    image = make_phantom(depth=40, first=15)[0]
    image.SetSpacing((0.9, 1.1, 3.0))
    for name in "ab":
        sources.save_itk_image(image, tmp_path / "in" / f"{name}.nii")
    predict(file, tmp_path / "in", tmp_path / "whole", Options(fastest=True))
    scans, prepare = [], Ensemble.prepare

    def prepare_checking_release(ensemble, scan):
        assert not any(earlier() for earlier in scans)
        scans.append(weakref.ref(scan))
        return prepare(ensemble, scan)

    monkeypatch.setattr(Ensemble, "prepare", prepare_checking_release)
    monkeypatch.setattr(Runtime, "preprocessed_voxels", 1000)
    monkeypatch.delattr(LazyImage, "to_array")
    results = predict(file, tmp_path / "in", tmp_path / "slabs", Options(fastest=True))
    assert [result.status for result in results] == ["predicted"] * 2
    eager, lazy = (read_lps_voxels(tmp_path / name / "b.nii.gz") for name in ("whole", "slabs"))
    assert eager.any()
    assert np.array_equal(eager, lazy)


@pytest.mark.parametrize("mode", ["fast", "fastest"])
def test_predict_in_a_fast_mode_runs_the_network_on_every_thin_slice(file, monkeypatch, mode):
    # After so short a training, some pixel of every slice reaches the default bound.
    monkeypatch.setattr(runner, "SCREENING_THRESHOLD", 0.5)
    image, tiles, run = make_phantom(depth=21, first=11)[0], [], OnnxNetwork.__call__
    image.SetSpacing((1.0, 1.0, 1.0))
    reference = {"folds": [0], "mirroring": False} if mode == "fastest" else {}
    expected = read_lps_voxels(Predictor(file, **reference).predict(image))
    monkeypatch.setattr(OnnxNetwork, "__call__", lambda net, x: tiles.extend(x) or run(net, x))
    actual = read_lps_voxels(Predictor(file, **{mode: True}).predict(image))
    assert set(np.unique(expected)) == {0, 1, 2}
    assert np.array_equal(actual, expected)
    assert len({tile[1].tobytes() for tile in tiles}) >= 21


def test_predict_with_zero_or_empty_options_disables_stored_post_processing(file, tmp_path):
    opened, path = PackedFile.open(file), tmp_path / "cleaning.sunetpp"
    (graph := tmp_path / "graph").write_bytes(opened.get_models()[0].read_graph("0"))
    steps = packed_format.StoredPostprocessing(keep_largest=["kidney_left"], min_volume_ml=99)
    manifest = replace(opened.manifest, postprocessing=steps)
    write_packed(path, manifest, {get_graph_name(0, fold): graph for fold in "01"})
    array = np.concatenate([read_lps_voxels(make_phantom(depth=depth)[0]) for depth in (8, 4)])
    scan = sources.save_itk_image(
        sources.make_itk_image(array, (1, 1, 3)), tmp_path / "in" / "a.nii"
    )
    command = ["predict", "-m", str(path), "-i", str(scan), "-o", str(tmp_path / "out")]
    counts = []
    for options in ([], ["--min-volume", "0"], ["--min-volume", "0", "--keep-largest"]):
        if options:
            with pytest.raises(SunetppError, match="other models or options"):
                main([*command, *options])
        assert main([*command, *options, "--overwrite"]) == 0
        counts.append(np.count_nonzero(read_lps_voxels(tmp_path / "out" / "a.nii.gz") == 1))
    assert 0 == counts[0] < counts[1] < counts[2]
    unfiltered = Predictor(path, min_volume_ml=0, keep_largest=[]).predict(scan)
    assert np.count_nonzero(read_lps_voxels(unfiltered) == 1) == counts[2]


@pytest.mark.parametrize("folds", [0, [], "01"])
def test_predictor_and_pack_reject_folds_that_are_no_list_of_folds(original, file, tmp_path, folds):
    with pytest.raises(SunetppError, match="folds must be"):
        Predictor(file, folds=folds)
    with pytest.raises(SunetppError, match="folds must be"):
        pack(original, tmp_path / "a.sunetpp", folds=folds)


def test_resolve_channels_keeps_series_number_zero():
    assert Options(series=0).resolve_channels(["T1"])[0].pattern == "0"
    assert Options(channels={"T2": 0}).resolve_channels(["T1", "T2"])[1].pattern == "0"


def test_pack_keeps_a_file_that_another_process_wrote_meanwhile(original, tmp_path):
    output = tmp_path / "a.sunetpp"
    with pytest.raises(SunetppError, match="--overwrite"):
        pack(original, output, folds=[0], progress=lambda *_: output.write_text("first"))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]
