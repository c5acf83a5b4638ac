"""Checks the import order of the layers, and that the private third-party names in use exist."""

import ast
import graphlib
import pkgutil
from pathlib import Path

import pytest

PROJECT = Path(__file__).parent.parent
# From the bottom up. `utils` and the modules directly in the package lie below all of these.
LAYERS = [
    ["imaging"],
    ["networks"],
    ["storage"],
    ["training", "evaluation", "report"],
    ["inference"],
    ["trainers", "planners", "dataset_conversion"],
    ["experiments", "diagnosis"],
    ["cli"],
]
LAYER_INDEX_BY_PACKAGE = {
    package: level for level, layer in enumerate(LAYERS, 1) for package in layer
}
ALLOWED_ENGINE_IMPORTS = {
    *("errors", "imaging.paper_preprocessing", "utils.reporting", "settings"),
    *("slice_stacking", "networks.fast", "networks.precision", "evaluation.lesions"),
    *("networks.base", "networks.planes"),
    *("imaging.dicom_export", "imaging.dummy_spacing", "imaging.geometry", "imaging.holes"),
    *("storage.documents", "storage.packed", "storage.processing"),
    *("inference.options", "inference.review.agreement"),
}
FILE_SYSTEM_NAMES = {
    *("Path", "pathlib", "shutil", "tempfile", "TemporaryFile", "open", "glob", "rglob", "iterdir"),
    *("listdir", "scandir", "exists", "read_text", "read_bytes", "read_json", "write_dicom"),
}


def parse_sources():
    for directory in ("nnunet_sunetpp", "trainers", "planners", "dataset_conversion"):
        for path in (PROJECT / directory).rglob("*.py"):
            parts = path.relative_to(PROJECT).with_suffix("").parts
            name = ".".join(part for part in parts if part not in ("nnunet_sunetpp", "__init__"))
            if name:  # The package's own __init__ loads the public names lazily.
                yield name, ast.parse(path.read_text(encoding="utf-8"))


TREES = dict(parse_sources())


def iter_imported_modules(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "nnunet_sunetpp":
            module = node.module.partition(".")[2]
            for alias in node.names:
                submodule = f"{module}.{alias.name}".lstrip(".")
                yield submodule if submodule in TREES else module


IMPORTS = {name: set(iter_imported_modules(tree)) - {""} for name, tree in TREES.items()}


def get_layer_index(module):
    return LAYER_INDEX_BY_PACKAGE.get(module.partition(".")[0], 0)


def test_imports_never_point_to_a_higher_layer():
    assert len(IMPORTS) > 100
    upward = [
        (a, b)
        for a, others in IMPORTS.items()
        for b in others
        if get_layer_index(b) > get_layer_index(a)
    ]
    assert not upward


def test_engine_modules_use_no_file_system_names():
    engine = {name for name in TREES if name.startswith("inference.engine.")}
    allowed = engine | ALLOWED_ENGINE_IMPORTS
    assert len(engine) > 10
    for name in sorted(engine):
        assert not IMPORTS[name] - allowed, name
        nodes = list(ast.walk(TREES[name]))
        identifiers = {getattr(n, key, None) for n in nodes for key in ("id", "attr", "name")}
        assert not identifiers & FILE_SYSTEM_NAMES, name


def test_import_graph_has_no_cycles():
    graphlib.TopologicalSorter(IMPORTS).prepare()


@pytest.mark.parametrize(
    "name",
    [
        "batchgeneratorsv2.transforms.noise.gaussian_blur:_build_kernel",
        "torch:UntypedStorage._new_shared",
        "torch:Tensor._version",
        "torch:_foreach_copy_",
        "torch:_foreach_norm",
        "torch:cpu._is_amx_tile_supported",
        "torch:cpu._is_avx512_bf16_supported",
        "torch:nn.Module._apply",
        "torch:ops.mkldnn._convolution_pointwise",
        "torch:ops.mkldnn._convolution_pointwise_.binary",
        "torch:ops.mkldnn._is_mkldnn_bf16_supported",
        "torch.utils._python_dispatch:TorchDispatchMode",
        "torch.utils._pytree:tree_leaves",
    ],
)
def test_private_third_party_name_resolves(name):
    """None has a public equivalent. If one is removed, search the source for it."""
    assert pkgutil.resolve_name(name) is not None
