"""Marks parameter values that only ``make test-full`` runs."""

import pytest


def mark_slow(*values):
    """Return ``values`` as slow parameter sets. A tuple holds one value per argument name."""
    return [
        pytest.param(*(value if isinstance(value, tuple) else [value]), marks=pytest.mark.slow)
        for value in values
    ]


def mark_slow_except(values, *quick_values):
    """Return ``values`` in order, with all but ``quick_values`` marked as slow."""
    values = list(values)
    assert all(value in values for value in quick_values), f"{quick_values} not in {values}"
    return [value if value in quick_values else mark_slow(value)[0] for value in values]
