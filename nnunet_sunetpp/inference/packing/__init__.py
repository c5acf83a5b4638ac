"""Packs trained models into one file, which predicts without torch or nnU-Net."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from nnunet_sunetpp import __version__
from nnunet_sunetpp.errors import SunetppError, make_output_exists_error
from nnunet_sunetpp.inference.ensemble import Ensemble
from nnunet_sunetpp.inference.loading import load_network
from nnunet_sunetpp.inference.model_card import ModelCard, info
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.packing.cases import select_fold_cases
from nnunet_sunetpp.inference.packing.graphs import export_graph
from nnunet_sunetpp.inference.packing.int8_change import (
    generate_calibration_tiles,
    measure_int8_change,
)
from nnunet_sunetpp.inference.packing.model_metadata import build_member
from nnunet_sunetpp.inference.packing.quantization import quantize
from nnunet_sunetpp.inference.packing.verification import verify_packed_masks
from nnunet_sunetpp.inference.predict import Paths, to_paths
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.packed import (
    PACKED_EXTENSION,
    Manifest,
    PackedFile,
    StoredPostprocessing,
    get_graph_name,
    write_packed,
)
from nnunet_sunetpp.utils.atomic import (
    atomic_path,
    create_temporary_directory,
    translate_write_errors,
)
from nnunet_sunetpp.utils.reporting import Progress, log, track_progress

_LIBRARIES = ("nnunetv2", "torch", "onnx", "onnxruntime")


def pack(
    model_dirs: Paths,
    output: str | Path,
    *,
    int8: bool = False,
    int8_cases: int = 10,
    folds: Sequence[int | str] | None = None,
    orientation: str | None = None,
    threshold: float | None = None,
    postprocessing: str | Path | None = None,
    keep_largest: Sequence[str | int] | None = None,
    min_volume_ml: float | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> ModelCard:
    """Write trained models to one `.sunetpp` file, as `sunetpp pack` does.

    The file holds no pickle, case name, patient detail, host name or path. It is written only if
    it gives the same masks as the original.

    Args:
        model_dirs: A trained model's folder, or a list of them to average.
        output: The file to write. Its name must end in `.sunetpp`.
        int8: Whether to compute in 8-bit integers, which is faster and smaller. This needs the
            raw training data in `nnUNet_raw`. It is refused if it costs more than 0.005 mean Dice
            or 2% of the lesions found.
        int8_cases: On at most how many validation cases of each fold that cost is measured.
        folds: The folds to pack. The default is all finished folds.
        orientation: The orientation of the training scans, for a model that does not record it.
        threshold: As for `Predictor`. This and the next three are stored in the file, and then
            apply to every prediction.
        postprocessing: The path of nnU-Net's `postprocessing.json` or `postprocessing.pkl`.
        keep_largest: The names or values of labels that keep only their largest connected part.
        min_volume_ml: Connected parts that are smaller than this are removed.
        overwrite: Whether to replace an existing file.
        progress: A function `progress(task, done, total)`.

    Returns:
        The model card of the new file, as `info` gives it.

    Raises:
        SunetppError: If a model cannot be packed, or the packed model fails a check.

    Example:
        ```python
        from nnunet_sunetpp import pack

        print(pack("SUNetPPTrainer__nnUNetPlans__2d", "liver.sunetpp", int8=True))
        ```
    """
    output = Path(output).absolute()
    _check_output(output, overwrite)
    if int8_cases < 1:
        raise SunetppError("--int8-cases takes a number of cases, such as 10.")
    options = Options(
        folds=folds,
        device="cpu",
        precision="float32",
        orientation=orientation,
        trust_modality=True,
        threshold=threshold,
        postprocessing=postprocessing,
        keep_largest=keep_largest,
        min_volume_ml=min_volume_ml,
    )
    models = [
        StoredModel.find_newest(directory, options.folds) for directory in to_paths(model_dirs)
    ]
    manifest = _build_manifest(models, options)
    model_folds = [(index, fold) for index, model in enumerate(models) for fold in model.folds]
    cases = {
        (k, fold): select_fold_cases(models[k], fold, int8_cases) for k, fold in model_folds if int8
    }
    with translate_write_errors(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    with translate_write_errors(output), create_temporary_directory(output.parent) as staging:
        candidate = staging / output.name
        graphs = {get_graph_name(k, fold): staging / f"{k}_{fold}.onnx" for k, fold in model_folds}
        templates: dict[int, Any] = {}
        for k, fold in track_progress(model_folds, "Exporting folds", len(model_folds), progress):
            network, path = load_network(models[k], fold), graphs[get_graph_name(k, fold)]
            templates[k] = export_graph(network, models[k], path, templates.get(k))
        write_packed(candidate, manifest, graphs)
        verify_packed_masks(models, candidate, options)
        if int8:
            for k, fold in track_progress(
                model_folds, "Quantising folds", len(model_folds), progress
            ):
                tiles = generate_calibration_tiles(
                    models[k], fold, cases[k, fold].training, options
                )
                quantize(graphs[get_graph_name(k, fold)], tiles)
            write_packed(candidate, manifest := replace(manifest, precision="int8"), graphs)
            for k, packed in enumerate(PackedFile.open(candidate).get_models()):
                held_out = {fold: cases[k, fold].held_out for fold in packed.folds}
                change = measure_int8_change(models[k], packed, held_out, options, progress)
                manifest.members[k].card["int8_change"] = change
            write_packed(candidate, manifest, graphs)
        with atomic_path(output, lambda: _check_output(output, overwrite)) as partial:
            candidate.replace(partial)
    return info(output)


def _check_output(output: Path, overwrite: bool) -> None:
    if output.suffix != PACKED_EXTENSION or output.is_dir():
        raise SunetppError(f"-o takes the name of a file that ends in {PACKED_EXTENSION}.")
    if output.exists() and not overwrite:
        raise make_output_exists_error(output, "exists already")


def _build_manifest(models: Sequence[StoredModel], options: Options) -> Manifest:
    postprocessor = Ensemble(models, options).postprocessing
    unused = [path for m in models for path in m.folder.glob("crossval_*/postprocessing.json")]
    if unused and not options.postprocessing:
        log.warning("To pack nnU-Net's post-processing too, add --postprocessing %s", unused[0])
    keep_largest_names = [structure.name for structure in postprocessor.keep_largest_structures]
    return Manifest(
        [build_member(model, options.orientation) for model in models],
        StoredPostprocessing(
            postprocessor.rules, keep_largest_names, postprocessor.min_volume_ml, options.threshold
        ),
        "float32",
        # A local version label, after a plus sign, can contain the build host's name.
        {"nnunet-sunetpp": __version__}
        | {name: metadata.version(name).partition("+")[0] for name in _LIBRARIES},
    )
