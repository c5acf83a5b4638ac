"""The Liver Tumor Segmentation benchmark, in its challenge, Kaggle and Decathlon layouts."""

import filecmp
import re
from collections import defaultdict
from pathlib import Path

from nnunet_sunetpp.dataset_conversion.labels import Label
from nnunet_sunetpp.dataset_conversion.request import CaseSource, Discovery, Preset
from nnunet_sunetpp.imaging.scans.listing import list_files_recursively
from nnunet_sunetpp.imaging.volumes.files import get_image_stem, is_volume_file

_CHALLENGE_NAME = re.compile(r"(test-volume|volume|segmentation)[-_](\d+)")
_DECATHLON_NAME = re.compile(r"liver_(\d+)(?:_0000)?")
_DECATHLON_DIRECTORIES = {
    "imagestr": "volume",
    "labelstr": "segmentation",
    "imagests": "test-volume",
}


def discover_cases(source: Path) -> Discovery:
    discovery = Discovery()
    files: dict[str, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in list_files_recursively(source):
        if is_volume_file(path) and (role := _parse_role_and_number(path)):
            files[role[0]][role[1]].append(path)
        elif is_volume_file(path):
            discovery.skip_messages.append(
                f"{path} is not named like a LiTS file, such as volume-7.nii."
            )
        elif path.suffix.lower() in (".zip", ".tar"):
            discovery.skip_messages.append(f"{path} is an archive. Unpack it, if you have not yet.")
    volumes, masks = files["volume"], files["segmentation"]
    for number in sorted({*volumes, *masks}):
        if number in volumes and number in masks:
            discovery.cases.append(
                _build_case_source(source, number, volumes[number], masks[number])
            )
        else:
            unpaired_files, missing_role = (
                (volumes, "mask") if number in volumes else (masks, "volume")
            )
            discovery.skip_messages.append(f"{unpaired_files[number][0]} has no {missing_role}.")
    for number, paths in sorted(files["test-volume"].items()):
        discovery.cases.append(_build_case_source(source, number, paths, []))
    return discovery


def _parse_role_and_number(path: Path) -> tuple[str, int] | None:
    name = get_image_stem(path).lower()
    if match := _CHALLENGE_NAME.fullmatch(name):
        return match[1], int(match[2])
    role = _DECATHLON_DIRECTORIES.get(path.parent.name.lower())
    if role and (match := _DECATHLON_NAME.fullmatch(name)):
        return role, int(match[1])
    return None


def _build_case_source(
    source: Path, number: int, volumes: list[Path], masks: list[Path]
) -> CaseSource:
    conflict_messages = [
        f"{copies[0]} and {copy} have the same case number but different content. Remove one of "
        "them."
        for copies in (volumes, masks)
        for copy in copies[1:]
        if not filecmp.cmp(copies[0], copy, shallow=False)
    ]
    return CaseSource(
        name=str(number) if masks else f"test-{number}",
        number=number,
        root=source,
        images=tuple(volumes[:1]),
        masks=tuple(masks[:1]),
        label_maps=tuple(masks[:1]),
        is_unlabelled_test=not masks,
        error_message=" ".join(conflict_messages),
    )


PRESET = Preset(
    key="lits",
    dataset_name="LiTS",
    discover=discover_cases,
    labels=(Label("tumour", value=2, pattern="tumou?r"),),
    context=(Label("liver", value=1),),
    modality="CT",
    has_lesions=True,
    unit_spacing_is_unreliable=True,
)
