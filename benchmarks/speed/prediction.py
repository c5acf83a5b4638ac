"""Whole prediction commands, with equal folds and mirroring."""

from benchmarks.speed.environment import BenchmarkEnvironment
from nnunet_sunetpp.evaluation.lesions import match_lesions
from nnunet_sunetpp.networks.precision import has_native_bfloat16

from .timing import Table

NNUNET_ROW_TITLE = "nnU-Net 2D, nnUNetv2_predict"
# Another spacing than in training, so that both the input and the output are resampled.
_PIXEL_MM = 0.78


def measure_large_slices(environment: BenchmarkEnvironment) -> None:
    slices, folds = (100, 5) if environment.device == "cuda" else (20, 1)
    _measure_all_predictors(environment, (slices, 512, 512), folds)


def measure_small_scan(environment: BenchmarkEnvironment) -> None:
    _measure_all_predictors(environment, (35, 56, 40), 1)


def _measure_all_predictors(
    environment: BenchmarkEnvironment, shape: tuple[int, int, int], folds: int
) -> None:
    dataset, scans = (
        environment.create_dataset(shape[1:]),
        environment.write_scan(shape, pixel_mm=_PIXEL_MM),
    )
    baseline, sunetpp, mfpnet = (
        environment.create_model(dataset, f"{name}Trainer", folds)
        for name in ("nnUNet", "SUNetPP", "MFPNet")
    )
    table = Table(f"A scan of {shape}, {folds} fold(s), 4 mirrors")
    table.add(NNUNET_ROW_TITLE, environment.measure_nnunet(baseline, scans))
    table.add("nnU-Net 2D, sunetpp predict", environment.measure_sunetpp(baseline, scans))
    unfused_cost = table.add(
        "SUNet++ as defined, nnU-Net's predictor", environment.measure_unfused(sunetpp, scans)
    )
    table.add("SUNet++, nnUNetv2_predict", environment.measure_nnunet(sunetpp, scans))
    sunetpp_cost = table.add(
        "SUNet++, sunetpp predict", environment.measure_sunetpp(sunetpp, scans)
    )
    table.add("MFP-Net, sunetpp predict", environment.measure_sunetpp(mfpnet, scans))
    if environment.device == "cuda" or has_native_bfloat16():
        float32_cost = environment.measure_sunetpp(sunetpp, scans, "--precision", "float32")
        table.add("SUNet++, sunetpp predict in float32", float32_cost)
    speedup = unfused_cost.seconds / sunetpp_cost.seconds
    print(f"  SUNet++ is {speedup:.2f}× as fast as its plain definition.")


def measure_tuned_model(environment: BenchmarkEnvironment) -> None:
    for shape in ((8, 512, 512), (35, 56, 40)):
        dataset, scans = (
            environment.create_dataset(shape[1:]),
            environment.write_scan(shape, pixel_mm=_PIXEL_MM),
        )
        table = Table(f"sunetpp predict on a scan of {shape}, 1 fold, 4 mirrors")
        for trainer in ("nnUNetTrainer", "SUNetPPTunedTrainer"):
            table.add(
                trainer,
                environment.measure_sunetpp(environment.create_model(dataset, trainer, 1), scans),
            )


def measure_sparse_lesions(environment: BenchmarkEnvironment) -> None:
    shape = (100, 512, 512) if environment.device == "cuda" else (100, 96, 96)
    dataset, scans = environment.create_dataset(shape[1:]), environment.write_scan(shape, lesions=2)
    sunetpp = environment.create_model(dataset, "SUNetPPTrainer", 5, learn=True)
    table = Table(f"A scan of {shape} with two lesions of three slices, 5 folds, 4 mirrors")
    table.add(
        NNUNET_ROW_TITLE,
        environment.measure_nnunet(environment.create_model(dataset, "nnUNetTrainer", 5), scans),
    )
    table.add("SUNet++, sunetpp predict", environment.measure_sunetpp(sunetpp, scans))
    ensemble_mask = environment.read_mask()
    table.add(
        "SUNet++, sunetpp predict --fast", environment.measure_sunetpp(sunetpp, scans, "--fast")
    )
    best_iou = match_lesions(ensemble_mask > 0, environment.read_mask() > 0)[0].best_iou
    print(
        f"  --fast kept {sum(best_iou > 0)} of the {len(best_iou)} lesions that the ensemble found."
    )


def measure_long_scan(environment: BenchmarkEnvironment) -> None:
    """A tiny network and no mirroring: the scan, and not the network, is what fills memory."""
    shape = (1000, 512, 512)
    tiny_model = environment.create_model(
        environment.create_dataset(shape[1:]), "MFPNetTrainer", 1, width=4, depth=2
    )
    scans = environment.write_scan(shape)
    table = Table(f"A scan of {shape} that needs no resampling, with a tiny network of one slice")
    table.add("nnUNetv2_predict", environment.measure_nnunet(tiny_model, scans, "--disable_tta"))
    table.add("sunetpp predict", environment.measure_sunetpp(tiny_model, scans, "--no-mirroring"))
