"""Opens packed models and model directories. Only the latter need torch and nnU-Net."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.inference.engine.runner import ModelRunner
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.storage.packed import (
    PACKED_EXTENSION,
    PackedFile,
    PackedModel,
    StoredPostprocessing,
)
from nnunet_sunetpp.utils.installation import require_full_install

if TYPE_CHECKING:
    from nnunet_sunetpp.storage.model import StoredModel

Model: TypeAlias = "StoredModel | PackedModel"


def open_models(sources: Sequence["str | Path | Model"], options: Options) -> list[Model]:
    """With ``options.fastest``, return only the first fold of the first model."""
    if not sources:
        raise SunetppError("Name at least one model.")
    models: list[Model] = []
    for source in sources:
        models += _open_path(Path(source), options) if isinstance(source, str | Path) else [source]
    return [replace(models[0], folds=models[0].folds[:1])] if options.fastest else models


def load_model_runner(model: Model, options: Options) -> ModelRunner:
    mirroring = options.mirroring and not options.fastest
    if isinstance(model, PackedModel):
        from nnunet_sunetpp.inference.engine import onnx_runtime

        return onnx_runtime.load_runner(model, mirroring)
    from nnunet_sunetpp.inference import loading
    from nnunet_sunetpp.utils.devices import choose_device

    return loading.load_runner(model, choose_device(options.device), options.precision, mirroring)


def get_stored_postprocessing(models: Sequence[Model]) -> StoredPostprocessing:
    packed = [model for model in models if isinstance(model, PackedModel)]
    for model in packed[1:]:
        if model.file.manifest.postprocessing != packed[0].file.manifest.postprocessing:
            raise SunetppError(
                f"{packed[0].path} and {model.path} have different post-processing. Use one of "
                f"them, or pack their models into one file."
            )
    return packed[0].file.manifest.postprocessing if packed else StoredPostprocessing()


def _open_path(path: Path, options: Options) -> Sequence[Model]:
    if path.is_file() or (path.suffix == PACKED_EXTENSION and not path.is_dir()):
        file = PackedFile.open(path)
        if options.device not in (None, "cpu"):
            raise SunetppError(
                f"{path} is a packed model, which runs on the CPU. Leave out --device, or pass "
                f"the model's folder."
            )
        if options.precision not in ("auto", file.manifest.precision):
            raise SunetppError(
                f"{path} was packed in {file.manifest.precision}, and cannot compute in "
                f"{options.precision}. Leave out --precision."
            )
        return file.get_models(options.folds)
    with require_full_install(f"{path} is not a packed model file, and a model's folder"):
        from nnunet_sunetpp.storage.model import StoredModel
        from nnunet_sunetpp.utils.devices import choose_device

    choose_device(options.device)
    return [StoredModel.find_newest(path, options.folds)]
