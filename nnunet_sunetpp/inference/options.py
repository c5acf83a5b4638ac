"""The options of prediction and its outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.modality import PetUnit
from nnunet_sunetpp.settings import Precision

Mode = Literal["full", "fast", "fastest"]
FORMATS = {"nifti": ".nii.gz", "rtstruct": ".rtstruct.dcm", "seg": ".seg.dcm"}


@dataclass(frozen=True)
class Channel:
    """``pattern`` identifies the channel's file or series. The default is ``name``."""

    name: str
    pattern: str | None = None
    pet_unit: PetUnit = "stored"

    @property
    def search_term(self) -> str:
        return self.pattern or self.name


@dataclass(frozen=True)
class Options:
    """The options of `predict`. Each one is also an option of `sunetpp predict`.

    `Predictor` takes these as arguments too, and describes them: `folds`, `device`,
    `mirroring`, `fast`, `fastest`, `precision`, `threshold`, `postprocessing`, `keep_largest`,
    `min_volume_ml`, `orientation`, `series`, `channels`, `trust_modality` and `trust_positions`.

    Attributes:
        formats: The formats of the masks, from `"nifti"`, `"rtstruct"` and `"seg"`. The default is
            NIfTI, or the data set's own format for a model trained on PNG, BMP or TIFF files.
        findings: Whether to write a table of each scan's connected parts.
        overlay: Whether to write a picture of each scan with its labels.
        probabilities: Whether to write a probability map for each foreground label.
        overwrite: Whether to replace existing results.

    Example:
        ```python
        from nnunet_sunetpp.inference.options import Options

        options = Options(formats=["seg"], threshold=0.3, findings=True)
        ```
    """

    # The models
    folds: Sequence[int | str] | None = None
    mirroring: bool = True
    fast: bool = False
    fastest: bool = False
    device: str | None = None
    precision: Precision = "auto"
    # The scans
    series: str | None = None
    channels: Mapping[str, str] = field(default_factory=dict)
    orientation: str | None = None
    trust_modality: bool = False
    trust_positions: bool = False
    # Post-processing
    postprocessing: str | Path | None = None
    keep_largest: Sequence[str | int] | None = None
    min_volume_ml: float | None = None
    # The results
    formats: Sequence[str] | None = None
    findings: bool = False
    overlay: bool = False
    overwrite: bool = False
    probabilities: bool = False
    threshold: float | None = None

    def __post_init__(self) -> None:
        if self.formats is not None and (not self.formats or set(self.formats) - set(FORMATS)):
            raise SunetppError(f"The formats must be a list, chosen from {', '.join(FORMATS)}.")
        if self.precision not in get_args(Precision):
            raise SunetppError(f"The precision must be one of {', '.join(get_args(Precision))}.")
        if self.folds is not None and (isinstance(self.folds, int | str) or not len(self.folds)):
            raise SunetppError(
                f"folds must be a list with at least one fold, such as [0], not {self.folds!r}."
            )
        if self.min_volume_ml is not None and not 0 <= self.min_volume_ml < math.inf:
            raise SunetppError("--min-volume takes a volume in ml, such as 0.05.")
        if self.threshold is not None and not 0 < self.threshold <= 1:
            raise SunetppError("--threshold takes a probability above 0 and up to 1, such as 0.3.")

    @property
    def mode(self) -> Mode:
        return "fastest" if self.fastest else "fast" if self.fast else "full"

    def resolve_channels(self, names: Sequence[str]) -> list[Channel]:
        """Return a ``Channel`` for each of ``names``, with its pattern by name or index."""
        if self.series is not None and len(names) > 1:
            raise SunetppError(
                f"The model has the channels {', '.join(names)}. Pick each one's series with "
                f"--channel NAME=PATTERN, in place of --series."
            )
        patterns = {str(name).casefold(): str(pattern) for name, pattern in self.channels.items()}
        valid_keys = {key for k, name in enumerate(names) for key in (str(k), name.casefold())}
        if unknown := patterns.keys() - valid_keys:
            raise SunetppError(
                f"The model has no channel {unknown.pop()}. Its channels are: {', '.join(names)}."
            )
        series = None if self.series is None else str(self.series)
        return [
            Channel(name, patterns.get(str(k), patterns.get(name.casefold(), series)))
            for k, name in enumerate(names)
        ]
