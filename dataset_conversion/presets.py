"""The general kinds, which take the user's labels, and the presets that add default labels.

``SEHPI`` is hepatobiliary-phase liver MRI with the four lesion classes of the SUNet++ paper.
``PELVIC`` is pelvic MRI or CT with the five organs of the MFP-Net paper.
Their clinical names follow AAPM TG-263, and their codes are from SNOMED CT.
"""

from dataclasses import replace

from nnunet_sunetpp.dataset_conversion.discovery import discover_patients
from nnunet_sunetpp.dataset_conversion.labels import Label
from nnunet_sunetpp.dataset_conversion.request import Preset
from nnunet_sunetpp.imaging.dicom.terminology import ABNORMAL_STRUCTURE, Code, Terminology
from nnunet_sunetpp.imaging.sides import LEFT_WORDS, RIGHT_WORDS
from nnunet_sunetpp.storage.structures import StructureRecord

LESIONS = Preset(
    key="lesions",
    dataset_name="Lesions",
    discover=discover_patients,
    labels=(),
    context=(Label("body", pattern="external|skin"),),
    modality=None,
    has_lesions=True,
)
ORGANS = Preset(
    key="organs",
    dataset_name="Organs",
    discover=discover_patients,
    labels=(),
    modality=None,
    has_lesions=False,
)


def _describe_organ(
    name: str, value: str, meaning: str, side: Code | None = None
) -> StructureRecord:
    return StructureRecord(name, Terminology("ORGAN", Code(value, "SCT", meaning), side))


def _describe_lesion(name: str, roi_type: str, value: str, meaning: str) -> StructureRecord:
    code = Code(value, "SCT", meaning)
    return StructureRecord(name, Terminology(roi_type, code, category=ABNORMAL_STRUCTURE))


def _build_femoral_head_pattern(side_words: frozenset[str]) -> str:
    side = "|".join(sorted(side_words))
    # A plain "Femur" may be the whole bone, so it requires an explicit --label.
    femur = "fem(ur|oral)?"
    head = f"({femur}head|head(of)?{femur})"
    return f"({side}){head}|{head}({side})|{femur}({side})head"


PELVIC = replace(
    ORGANS,
    key="pelvic",
    dataset_name="Pelvic",
    labels=(
        Label("anal_canal", value=1, pattern="analcanal|canalanal"),
        Label("bladder", value=2, pattern="(urinary)?bladder"),
        Label("rectum", value=3, pattern="rectum"),
        Label("femoral_head_left", value=4, pattern=_build_femoral_head_pattern(LEFT_WORDS)),
        Label("femoral_head_right", value=5, pattern=_build_femoral_head_pattern(RIGHT_WORDS)),
    ),
    structures={
        "anal_canal": _describe_organ("Canal_Anal", "53505006", "Anus"),
        "bladder": _describe_organ("Bladder", "89837001", "Bladder"),
        "rectum": _describe_organ("Rectum", "34402009", "Rectum"),
        "femoral_head_left": _describe_organ(
            "Femur_Head_L", "2812003", "Femoral head", Code("7771000", "SCT", "Left")
        ),
        "femoral_head_right": _describe_organ(
            "Femur_Head_R", "2812003", "Femoral head", Code("24028007", "SCT", "Right")
        ),
    },
)


def _make_liver_lesion_label(name: str, value: int, spellings: str) -> Label:
    # Lesions are often numbered: "Cyst 1", "Cyst 2".
    return Label(name, value=value, pattern=rf"(liver|hepatic)?({spellings})\d*")


SEHPI = replace(
    LESIONS,
    key="sehpi",
    dataset_name="SEHPI",
    labels=(
        _make_liver_lesion_label(
            "liver_cancer", 1, "gtvpliver|cancer|hcc|(hepatocellular)?carcinoma"
        ),
        _make_liver_lesion_label(
            "metastasis", 2, "gtvlivermet|metastas[ie]s|mets?|metastatictumou?r"
        ),
        _make_liver_lesion_label("cyst", 3, "cysts?"),
        _make_liver_lesion_label("haemangioma", 4, "ha?emangiomas?"),
    ),
    context=(Label("liver"), *LESIONS.context),
    modality="MRI",
    structures={
        "liver": _describe_organ("Liver", "10200004", "Liver"),
        "liver_cancer": _describe_lesion("GTVp_Liver", "GTV", "372087000", "Neoplasm, Primary"),
        "metastasis": _describe_lesion("GTV_Liver^Met", "GTV", "14799000", "Neoplasm, Secondary"),
        # Benign lesions are not targets, so they are named and typed as parts of the organ.
        "cyst": _describe_lesion("Liver^Cyst", "ORGAN", "367643001", "Cyst"),
        "haemangioma": _describe_lesion("Liver^Hemangioma", "ORGAN", "400210000", "Hemangioma"),
    },
)
