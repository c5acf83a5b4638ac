"""Finds possible annotations among the files that are neither volumes nor DICOM."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from nnunet_sunetpp.imaging.scans.listing import list_entries
from nnunet_sunetpp.imaging.scans.names import MASK_WORDS, list_phrases, split_words
from nnunet_sunetpp.imaging.volumes.files import get_image_stem, is_volume_file
from nnunet_sunetpp.imaging.volumes.nifti import find_header_file


def _make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A file whose extension is in none of these sets is a candidate, unless its path has one of
# _AUXILIARY_FILE_WORDS or it is under a directory that contains a program.
_PROGRAM_EXTENSIONS = _make_word_set("exe dll jar so dylib msi dmg ocx bat cmd sh com sys class")
_NON_ANNOTATION_EXTENSIONS = _PROGRAM_EXTENSIONS | _make_word_set(
    "pdf doc docx odt rtf md rst htm html css js xsl xslt chm hlp ppt pptx eml msg ico icns cur "
    "ttf otf woff woff2 inf ini cfg conf config manifest properties plist lnk url log lock md5 "
    "sha1 sha256 sfv db mp4 avi mov wmv wav mp3 py ipynb m r bval bvec mrml ctbl tfm dir"
)
# These are candidates only if their path has a label name or one of _ANNOTATION_WORDS.
_TEXT_AND_TABLE_EXTENSIONS = _make_word_set("txt csv tsv xls xlsx ods tmp") | {""}
_ANNOTATION_EXTENSIONS = _make_word_set(
    "mat npy npz h5 hdf5 pkl pt mgz mgh mnc gipl img raw zraw vtk vtp vti vtu stl obj ply gii "
    "roi rois roi_series rois_series voi mrb fcsv am nii nrrd mha mhd"
)
_ANNOTATION_WORDS = MASK_WORDS | _make_word_set(
    "lesion lesions tumor tumour tumors tumours gtv ctv voi vois labelled labeled segmented "
    "outline outlines markups mrk ground truth groundtruth"
)
_AUXILIARY_FILE_WORDS = _make_word_set(
    "readme license licence copyright changelog manual help autorun index manifest metadata "
    "dataset config settings logo icon icons thumbnail thumbnails thumbs preview screenshot "
    "screenshots scene report reports befund viewer weasis osirix horos radiant pdi jre"
)
_SHAPES_IN_JSON = re.compile(rb'"(shapes|points|polygons?|contours?|segmentation|markups)"', re.I)


def find_annotation_candidates(
    files: Sequence[Path], root: Path, is_label_name: Callable[[str], bool]
) -> list[Path]:
    """Return ``files`` without documents, programs and other auxiliary files."""
    program_directories = {
        file.parent for file in files if _get_file_extension(file) in _PROGRAM_EXTENSIONS
    }
    # Exclude root: on a hospital CD, it contains both the viewer program and the data.
    viewer_directories = program_directories - {root}

    def is_candidate(file: Path) -> bool:
        file_extension, relative_path = _get_file_extension(file), file.relative_to(root)
        if file_extension in _NON_ANNOTATION_EXTENSIONS or _is_companion_file(file):
            return False
        if file_extension in _ANNOTATION_EXTENSIONS:
            return True
        names = [*relative_path.parent.parts, file.name.removesuffix(file.suffix)]
        auxiliary_flags = [
            not _AUXILIARY_FILE_WORDS.isdisjoint(split_words(name)) for name in names
        ]
        if any(auxiliary_flags[:-1]) and viewer_directories.intersection(file.parents):
            return False
        annotation_flags = [_is_annotation_name(name, is_label_name) for name in names]
        if file_extension in _TEXT_AND_TABLE_EXTENSIONS:
            return any(annotation_flags) and not auxiliary_flags[-1]
        if annotation_flags[-1] or (any(annotation_flags) and not auxiliary_flags[-1]):
            return True
        return not (any(auxiliary_flags) or program_directories.intersection(file.parents))

    return list(filter(is_candidate, files))


def is_named_as_mask(path: Path, root: Path, is_label_name: Callable[[str], bool]) -> bool:
    """Whether a component of ``path`` below ``root`` has a label name or an annotation word."""
    return any(_is_annotation_name(name, is_label_name) for name in path.relative_to(root).parts)


def _is_annotation_name(name: str, is_label_name: Callable[[str], bool]) -> bool:
    # A number in a name is not a label's value.
    texts = (phrase for phrase in list_phrases(name) if not phrase.isdecimal())
    return not _ANNOTATION_WORDS.isdisjoint(split_words(name)) or any(map(is_label_name, texts))


def _get_file_extension(file: Path) -> str:
    """Return the extension before any .gz, or "" if it is numeric, as at the end of a UID."""
    file_extension = Path(file.name.lower().removesuffix(".gz") or file.name).suffix[1:]
    return "" if file_extension.isdecimal() else file_extension


def _is_companion_file(file: Path) -> bool:
    """Whether ``file`` is a header's data file, an extracted archive or a JSON sidecar."""
    if _get_file_extension(file) in ("zip", "tar", "tgz", "7z", "rar"):
        return file.with_name(re.sub(r"(?i)(\.tar)?\.\w+$", "", file.name)).is_dir()
    if _get_file_extension(file) == "json" and file.is_file():
        volume_stems = {
            get_image_stem(entry) for entry in list_entries(file.parent) if is_volume_file(entry)
        }
        return file.stem in volume_stems and not _SHAPES_IN_JSON.search(file.read_bytes())
    return find_header_file(file) is not None
