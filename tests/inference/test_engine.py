"""Our batched prediction, against nnU-Net's own."""

import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder2

from nnunet_sunetpp import pack
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.inference.engine import onnx_runtime
from nnunet_sunetpp.inference.engine.assembly import assemble_segmentation, split_into_slice_chunks
from nnunet_sunetpp.inference.engine.labels import Labels
from nnunet_sunetpp.inference.engine.probability_store import ProbabilityMap, ProbabilityStore
from nnunet_sunetpp.inference.engine.tiling import SlidingWindow
from nnunet_sunetpp.inference.engine.torch_runtime import TorchRuntime
from nnunet_sunetpp.inference.loading import load_runner
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.packed import PackedFile
from nnunet_sunetpp.utils.atomic import write_json
from tests import datasets, running
from tests.markers import mark_slow

CPU = torch.device("cpu")
ON_CPU = TorchRuntime(CPU)


def predict_probabilities(runner, image, spacing):
    chunks = runner.generate_chunks(runner.preprocess(image, {"spacing": spacing}))
    store = ProbabilityStore(io.BytesIO(), image.shape[1:], runner.labels)
    for chunk in chunks:
        store.add_chunk(chunk)
    return np.stack([ProbabilityMap(store, k) for k in range(runner.labels.num_segmentation_heads)])


def assert_matches_nnunet(run, folds, shape, spacing, packs=False):
    image = np.zeros((2, *shape), np.float32)
    image[:, 1:, 3:-2, 1:-4] = np.random.default_rng(0).normal(120, 30, image.shape)[:, 1:, 5:, 5:]
    reference = running.load_predictor(run, folds)
    _, expected = reference.predict_single_npy_array(image, {"spacing": spacing}, None, None, True)
    runner = load_runner(StoredModel.find(run.output_folder_base, folds), CPU, "float32")
    actual = predict_probabilities(runner, image, spacing)
    if packs:
        card = pack(run.output_folder_base, Path(run.output_folder, "a.sunetpp"), folds=folds)
        packed = onnx_runtime.load_runner(PackedFile.open(card.path).get_models()[0])
        np.testing.assert_allclose(predict_probabilities(packed, image, spacing), actual, atol=1e-4)
    # nnU-Net's float16 weights nearly underflow in a tile's corners, which rounds its logits.
    assert np.mean(np.abs(actual - expected) > 2e-3) < 0.02
    assert (
        np.abs(actual - expected).mean() < 3e-4 < expected[:, 1:, 3:-2, 1:-4].std((1, 2, 3)).min()
    )


@pytest.fixture(scope="module")
def two_folds(organs, tmp_path_factory):
    with patch.dict(os.environ, nnUNet_results=str(tmp_path_factory.mktemp("two_folds"))):
        return [running.train_model(organs, fold=fold, depth=3, iterations=9) for fold in (0, 1)]


@pytest.mark.parametrize(
    ("shape", "spacing"),
    [((4, 40, 35), [2.5, 0.8, 1.1]), ((3, 14, 50), [6, 1, 1]), ((4, 11, 30), [1, 4, 1])],
    ids=["resampled", "thick and padded", "thick within the plane"],
)
def test_runner_with_two_sunetpp_folds_matches_nnunet(two_folds, shape, spacing):
    assert_matches_nnunet(two_folds[0], [0, 1], shape, spacing)


@pytest.mark.parametrize("trainer", ["nnUNetTrainer", "BaselineTrainer", "MFPNetTrainer"])
def test_runner_with_regions_matches_nnunet_for_other_trainers(regions, results, trainer):
    settings = {"slices": 3} if trainer == "BaselineTrainer" else {"iterations": 20}
    run = running.train_model(regions, trainer, precision="float32", **settings)
    assert_matches_nnunet(run, [0], (3, 30, 31), [2.5, 1.2, 0.9], packs=trainer == "nnUNetTrainer")


@pytest.mark.parametrize("kind", ["3d", *mark_slow("paper", "transposed")])
def test_runner_with_3d_paper_or_transposed_plans_matches_nnunet(results, monkeypatch, kind):
    name = datasets.prepare_dataset(datasets.write_organs("Dataset832_Planned"), configurations=())
    if kind == "3d":
        datasets.prepare_dataset(name, configurations=["3d_fullres"])
        run = running.train_model(name, "BaselineTrainer", configuration="3d_fullres", batch_size=2)
    elif kind == "paper":
        monkeypatch.setenv("SUNETPP_RESIZE", "6,24,16")
        datasets.prepare_dataset(name, "SUNetPPPaperPlanner")
        run = running.train_model(
            name, "SUNetPPPaperTrainer", plans="SUNetPPPaperPlans", iterations=9
        )
    else:
        run = running.train_model(datasets.prepare_dataset(name), depth=3, iterations=9)
        plans = Path(run.output_folder_base, "plans.json")
        transposition = {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}
        write_json(plans, datasets.read_json(plans) | transposition)
    assert_matches_nnunet(run, [0], (9, 22, 19), [2, 1.1, 1.2], packs=True)


class MemoryLimitedNetwork(torch.nn.Module):
    """Triggers a real allocation failure if a batch has more than ``max_batch_size`` tiles."""

    def __init__(self, max_batch_size):
        super().__init__()
        self.max_batch_size = max_batch_size

    def forward(self, tiles):
        torch.empty(2**60 if len(tiles) > self.max_batch_size else 0, dtype=torch.uint8)
        return tiles * 2


def test_sliding_window_reduces_batch_size_when_out_of_memory():
    samples = torch.randn(5, 1, 12, 9)
    window = SlidingWindow([MemoryLimitedNetwork(3)], (8, 8), (0, 1), ON_CPU)
    torch.testing.assert_close(window(samples), samples * 2)
    assert window.batch_size <= 3
    with pytest.raises(SunetppError, match="Even one tile"):
        SlidingWindow([MemoryLimitedNetwork(0)], (8, 8), (), ON_CPU)(samples)


def test_sliding_window_disables_autotuning_and_restores_it(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    window = SlidingWindow([lambda x: x + torch.backends.cudnn.benchmark], (8, 8), (), ON_CPU)
    assert not window(torch.zeros(1, 1, 8, 8)).any()
    assert torch.backends.cudnn.benchmark


def test_sliding_window_restores_autotuning_after_last_thread_exits(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    entered, first_is_done, futures = threading.Event(), threading.Event(), []

    def run_second_network(tiles):
        entered.set()
        assert first_is_done.wait(60)
        return tiles + torch.backends.cudnn.benchmark

    def run_first_network(tiles):
        futures.append(pool.submit(SlidingWindow([run_second_network], (8, 8), (), ON_CPU), tiles))
        assert entered.wait(60)
        return tiles

    with ThreadPoolExecutor(1) as pool:
        SlidingWindow([run_first_network], (8, 8), (), ON_CPU)(torch.zeros(1, 1, 8, 8))
        first_is_done.set()
    assert not futures[0].result().any()
    assert torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("names", "order", "threshold", "expected", "confidence"),
    [
        ({"a": 1, "b": 2}, None, None, [0, 0, 1], [0, 0, 0.5]),
        ({"a": 1, "b": 2}, None, 0.25, [0, 2, 1], [0, 0.3, 0.5]),
        ({"a": 1, "b": 2}, None, 0.6, [0, 0, 0], [0, 0, 0]),
        ({"whole": [1, 2], "core": 2}, [1, 2], 0.35, [0, 0, 2], [0, 0, 0.4]),
        ({"whole": [1, 2], "core": 2}, [1, 2], 0.5, [0, 0, 1], [0, 0, 0.5]),
    ],
)
def test_assemble_segmentation_selects_among_labels_above_threshold(
    names, order, threshold, expected, confidence
):
    labels = Labels({"labels": {"background": 0} | names, "regions_class_order": order})
    heads = np.array([[0.8, 0.45, 0.1], [0.1, 0.25, 0.5], [0.1, 0.3, 0.4]], np.float32)
    chunks = split_into_slice_chunks(heads[bool(order) :, None, None])
    actual = assemble_segmentation(chunks, (1, 1, 3), labels, True, threshold)
    assert actual.labels.ravel().tolist() == expected
    assert actual.confidence.ravel() == pytest.approx(confidence, abs=1e-3)


def test_final_validation_writes_same_summary_as_nnunet(regions, results, tmp_path):
    run = running.train_model(regions, iterations=30, depth=3)
    run.perform_actual_validation()
    model, directory = Path(run.output_folder_base), Path(run.output_folder, "validation")
    references = datasets.get_preprocessed_directory(regions) / "gt_segmentations"
    files = (model / "dataset.json", model / "plans.json", tmp_path / "own.json")
    with datasets.use_fast_preprocessing():
        compute_metrics_on_folder2(*map(str, (references, directory, *files)), 1, chill=True)
    assert (directory / "summary.json").read_text() == (tmp_path / "own.json").read_text()
