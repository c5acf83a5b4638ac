"""Removes fixed costs that hundreds of tiny runs would each pay. Results do not change."""

import hashlib
import pickle
from contextlib import contextmanager
from copy import deepcopy
from multiprocessing.pool import ThreadPool

import pytest
from nnunetv2.utilities import utils

from nnunet_sunetpp.inference.packing import graphs
from nnunet_sunetpp.inference.review import sources
from nnunet_sunetpp.networks import base


def memoize(function, make_key):
    """Call ``function`` once for each key, and return a copy of its result."""
    results = {}

    def get_result(*arguments):
        if (key := make_key(*arguments)) not in results:
            results[key] = function(*arguments)
        return deepcopy(results[key])

    return get_result


def make_network_key(network, *arguments):
    """Describe the layers and options of ``network`` and the shapes of its weights."""
    modules = [
        (name, type(module), {k: v for k, v in vars(module).items() if not k.startswith("_")})
        for name, module in network.named_modules(remove_duplicate=False)
    ]
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    return repr((modules, shapes, [getattr(value, "shape", value) for value in arguments]))


def make_content_key(*arguments):
    return hashlib.sha256(pickle.dumps(arguments)).digest()


@contextmanager
def apply_speedups():
    with pytest.MonkeyPatch.context() as patch:
        # nnU-Net forks 12 processes each time that it lists a data set's files.
        patch.setattr(utils, "Pool", lambda processes: ThreadPool(1))
        for module, name, make_key in (
            (base, "estimate_peak_elements", make_network_key),
            (graphs, "_trace_network", make_network_key),  # write_graph replaces the weights.
            (sources, "measure_case", make_content_key),
        ):
            patch.setattr(module, name, memoize(getattr(module, name), make_key))
        yield
