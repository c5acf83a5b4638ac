"""Reads and formats a packed model's metadata, without importing torch or ONNX Runtime."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnunet_sunetpp.inference.modality import infer_training_modality
from nnunet_sunetpp.inference.review.profile import Profile, Summary
from nnunet_sunetpp.storage.documents import make_corrupt_file_error
from nnunet_sunetpp.storage.label_sets import Region, format_region_key, parse_label_set
from nnunet_sunetpp.storage.packed import PackedFile, PackedModel, StoredPostprocessing

_UNKNOWN = "not recorded"


@dataclass(frozen=True)
class ModelCard:
    """The facts about a packed model. Printing it gives the text of `sunetpp info`.

    Attributes:
        path: The file.
        channel_names: The channels that the model takes, in order.
        labels: Each foreground label's name, and its values in the masks.
        precision: `"float32"` or `"int8"`.
        versions: The versions of the packages that wrote the file.
        models: For each model in the file, a dictionary with its `trainer`, `folds`, `version`,
            `cross_validation` scores, `pretrained_encoder`, `training_profile`, and for int8 the
            measured `int8_change`.
    """

    path: Path
    channel_names: list[str]
    labels: dict[str, tuple[int, ...]]
    precision: str
    versions: dict[str, str]
    models: list[dict[str, Any]]
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def info(file: str | Path) -> ModelCard:
    """Check every byte of a packed model, and return its model card, as `sunetpp info` does.

    Args:
        file: A file that `pack` wrote.

    Raises:
        SunetppError: If the file is damaged, too large, or from a newer release.

    Example:
        ```python
        from nnunet_sunetpp import info

        card = info("liver.sunetpp")
        print(card.labels, card.models[0]["cross_validation"])
        ```
    """
    packed = PackedFile.open(file)
    models, manifest = packed.get_models(), packed.manifest
    names = parse_label_set(models[0].dataset_json, packed.path).names
    try:
        lines = list(_format_card(packed, models, names))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise make_corrupt_file_error(
            packed.path, f"its model card cannot be read: {error!r}"
        ) from error
    return ModelCard(
        packed.path,
        models[0].channel_names,
        {name: tuple(filter(None, region)) for region, name in names.items()},
        manifest.precision,
        manifest.versions,
        [
            {"trainer": m.trainer_name, "folds": m.folds, "training_profile": m.profile}
            | m.card
            | {"version": m.version_name}
            for m in models
        ],
        # Names in the file are untrusted, and could contain terminal escape sequences.
        "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines),
    )


def format_int8_change(change: Mapping[str, Any]) -> Iterator[str]:
    yield f"Change from float32 to int8, on {change['cases']} cases that each fold never saw:"
    labels = change["labels"]
    for name, entry in labels.items():
        (before, after), (float32_count, int8_count) = entry["dice"], entry["found"]
        yield (
            f"  {name}: Dice {before:.4f} to {after:.4f} ({after - before:+.4f}), lesions found "
            f"{float32_count} to {int8_count} of {entry['lesions']}"
        )
    mean = sum(entry["dice"][1] - entry["dice"][0] for entry in labels.values()) / len(labels)
    float32_count, int8_count = (
        sum(entry["found"][side] for entry in labels.values()) for side in (0, 1)
    )
    relative_change = (int8_count - float32_count) / (float32_count or 1)
    yield f"  All labels: mean Dice {mean:+.4f}, lesions found {relative_change:+.1%}"


def _format_card(
    packed: PackedFile, models: Sequence[PackedModel], names: Mapping[Region, str]
) -> Iterator[str]:
    first, manifest = models[0], packed.manifest
    megabytes = packed.path.stat().st_size / 1e6
    yield f"{packed.path.name}: {megabytes:.1f} MB, {manifest.precision}. For research use only."
    yield f"Checksum: {packed.digest}"
    yield "Labels: " + ", ".join(f"{format_region_key(key)} {name}" for key, name in names.items())
    for index, name in enumerate(first.channel_names):
        modality = infer_training_modality(first, index) or _UNKNOWN
        yield f"Channel {index}: {name}. Modality: {modality}"
    yield f"Post-processing: {'; '.join(_format_postprocessing(manifest.postprocessing)) or 'none'}"
    yield "Packed with: " + ", ".join(f"{name} {v}" for name, v in manifest.versions.items())
    for model in models:
        patch_size = model.processing.patch_size
        yield ""
        yield f"Model: {model.trainer_name}, {len(patch_size)}D, folds {' '.join(model.folds)}"
        yield f"  Version: {model.version_name or _UNKNOWN}"
        yield f"  Patch: {' x '.join(map(str, patch_size))}. Mirrors: {2 ** len(model.mirror_axes)}"
        yield from (
            f"  {line}"
            for line in (*_format_training_profile(model, names), *_format_scores(model.card))
        )


def _format_postprocessing(stored: StoredPostprocessing) -> Iterator[str]:
    if stored.threshold:
        yield f"threshold {stored.threshold:g}"
    for rule in stored.rules:
        yield f"nnU-Net's largest part of {format_region_key(tuple(rule.values))}"
    for name in stored.keep_largest:
        yield f"largest part of {name}"
    if stored.min_volume_ml:
        yield f"no parts under {stored.min_volume_ml:g} ml"


def _format_training_profile(model: PackedModel, names: Mapping[Region, str]) -> Iterator[str]:
    profile = Profile.from_json(model.profile, model.path)
    yield "Training scans:"
    yield f"  Orientation: {', '.join(model.orientations) or _UNKNOWN}"
    yield f"  Pixel spacing: {_format_range(profile.grid, 'pixel_mm', ' mm')}"
    yield f"  Slice spacing: {_format_range(profile.grid, 'slice_mm', ' mm')}"
    longest_side = _format_range(profile.grid, "longest_side_mm", " mm")
    yield f"  Longest side of the field of view: {longest_side}"
    for name, channel in zip(model.channel_names, profile.channels, strict=False):
        yield f"  Intensities of {name} within the labels: {_format_range(channel, 'foreground')}"
    for region, name in names.items():
        if label := profile.labels.get(format_region_key(region)):
            yield f"  Volume of {name}: {_format_range(label, 'volume_ml', ' ml')}"
    if encoder := model.card["pretrained_encoder"]:
        yield f"Pretrained encoder: {encoder['name']}. Licence: {encoder.get('licence', _UNKNOWN)}"
    if started := model.card["started_from_other_weights"]:
        yield "Training started from another model's weights. Their licence is not recorded."
    elif not encoder:
        yield f"Pretrained weights: {_UNKNOWN if started is None else 'none'}"


def _format_scores(card: Mapping[str, Any]) -> Iterator[str]:
    scores = card["cross_validation"]
    method = (
        "each fold alone in its original form, without post-processing:" if scores else _UNKNOWN
    )
    yield f"Cross-validation{',' if scores else ':'} {method}"
    for name, entry in scores.items():
        yield f"  {name}: mean Dice {entry['dice']:.3f} in {entry['cases']} cases with this label"
    if "int8_change" in card:
        yield from format_int8_change(card["int8_change"])


def _format_range(summary: Summary, name: str, unit: str = "") -> str:
    if name not in summary.ranges:
        return _UNKNOWN
    low, high = summary.ranges[name]
    return f"{low:g} to {high:g}{unit}"
