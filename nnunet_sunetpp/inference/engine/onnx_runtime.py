"""Runs a packed model's graphs with ONNX Runtime, on the CPU.

Other modules must import ``onnxruntime`` from here, which turns its telemetry off.
"""

import os
from contextlib import suppress
from functools import cache

import numpy as np

from nnunet_sunetpp.errors import summarize_error
from nnunet_sunetpp.inference.engine.labels import Labels
from nnunet_sunetpp.inference.engine.runner import ModelRunner
from nnunet_sunetpp.inference.engine.runtime import Runtime
from nnunet_sunetpp.storage.documents import make_corrupt_file_error
from nnunet_sunetpp.storage.packed import PackedModel

# By default it reports to Microsoft. With this variable set before it starts, it creates no
# uploader, no events and no device identifier.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

# This covers Windows' own tracing, and a program that has imported the library before us.
onnxruntime.disable_telemetry_events()

_LOG_SEVERITY_FATAL = 4


def make_session_options() -> onnxruntime.SessionOptions:
    _register_shared_allocator()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_SEVERITY_FATAL
    options.intra_op_num_threads = _get_thread_count()
    options.enable_mem_pattern = False
    for key, value in {
        "session.use_env_allocators": "1",
        # Each fold has a thread pool, whose spinning would otherwise delay the next fold.
        "session.force_spinning_stop": "1",
        # Block external weight files: their base directory is set to a regular file.
        "session.model_external_initializers_file_folder_path": __file__,
    }.items():
        options.add_session_config_entry(key, value)
    return options


class OnnxNetwork:
    """Runs a graph with batch size 1. On a CPU, a larger batch is no faster."""

    def __init__(self, graph: bytes) -> None:
        self._session = onnxruntime.InferenceSession(
            graph, make_session_options(), ["CPUExecutionProvider"], enable_fallback=False
        )
        (self.input,), (self.output,) = self._session.get_inputs(), self._session.get_outputs()

    def __call__(self, tiles: np.ndarray) -> np.ndarray:
        feeds = ({self.input.name: np.ascontiguousarray(tile)[None]} for tile in tiles)
        return np.concatenate([self._session.run(None, feed)[0] for feed in feeds])


def load_runner(model: PackedModel, mirroring: bool = True) -> ModelRunner:
    processing, labels = model.processing, Labels(model.dataset_json)
    channels = (len(model.channel_names) * processing.slices, labels.num_segmentation_heads)
    networks = []
    for fold in model.folds:
        graph = model.read_graph(fold)
        try:
            networks.append(network := OnnxNetwork(graph))
        except Exception as error:  # ONNX Runtime's errors share no other base.
            cause = f"fold {fold} does not load: {summarize_error(error)}"
            raise make_corrupt_file_error(model.path, cause) from error
        shapes = [network.input.shape, network.output.shape]
        if shapes != [[1, count, *processing.patch_size] for count in channels]:
            raise make_corrupt_file_error(
                model.path, f"fold {fold} does not fit the model's description"
            )
    axes = model.mirror_axes if mirroring else ()
    return ModelRunner(processing, labels, networks, axes, Runtime())


@cache
def _register_shared_allocator() -> None:
    """Register one memory arena for all sessions. By default, each fold retains a separate one."""
    kinds = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    memory_info = onnxruntime.OrtMemoryInfo("Cpu", kinds[0], 0, kinds[1])
    arena_config = onnxruntime.OrtArenaCfg({"arena_extend_strategy": 1})
    with suppress(RuntimeError):  # The host application has already registered one.
        onnxruntime.create_and_register_allocator(memory_info, arena_config)


def _get_thread_count() -> int:
    """Return OMP_NUM_THREADS or the CPU affinity count, both of which ONNX Runtime ignores.

    Without either limit, return 0, which selects its default.
    """
    if (variable_value := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(variable_value)
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return 0 if affinity_count == os.cpu_count() else affinity_count
