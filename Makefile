PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP_INSTALL := "$(BIN)/python" -m pip install --quiet --disable-pip-version-check
SOURCES := setup.cfg setup.py nnunet_sunetpp.pth \
	$(shell find nnunet_sunetpp trainers planners dataset_conversion -type f -not -name '*.pyc')
NNUNET_TESTS := tests/trainers/test_nnunet_releases.py tests/trainers/test_pinned.py \
	tests/trainers/test_three_planes.py tests/test_stored_formats.py

DATASET ?= $(SUNETPP_TEST_DATA)/raw/Dataset030_ACDC

# tests/conftest.py groups and orders the tests for the two workers.
PYTEST := "$(BIN)/pytest" -n 2 --dist loadgroup --no-loadscope-reorder
MARKERS ?= not slow

.PHONY: demo test test-full test-nnunet-2.8 test-nnunet-2.9 check lint types docs test-cuda benchmark-gpu

demo: .venv/.installed
	"$(BIN)/sunetpp" demo

# The checks, and then the tests on nnU-Net 2.9, run beside the tests on 2.8.
test: .venv/.installed .venv/.tools
	$(MAKE) --jobs 2 --keep-going test-nnunet-2.8 check test-nnunet-2.9

test-full:
	$(MAKE) test MARKERS= NNUNET_TESTS="$(NNUNET_TESTS) tests/trainers/test_distributed.py"

test-nnunet-2.8: .venv/.installed .venv/.tools
	$(PYTEST) -m "$(MARKERS)"

# The tests that depend most on nnU-Net's release, with 2.9 in front of the installed 2.8.
test-nnunet-2.9: .venv/.installed .venv/.tools .venv/nnunet-2.9
	PYTHONPATH="$(CURDIR)/.venv/nnunet-2.9" "$(BIN)/pytest" -m "$(MARKERS)" $(NNUNET_TESTS)

check: lint types docs

lint: .venv/.installed .venv/.tools
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .

# mypy runs on the installed package, since only there do the sibling folders sit inside it.
types: .venv/.installed .venv/.tools
	cd .venv && "$(BIN)/mypy" --config-file ../pyproject.toml -p nnunet_sunetpp

# Every warning fails the build, and a broken link or anchor is a warning.
docs: .venv/.installed .venv/.tools
	"$(BIN)/sphinx-build" --fail-on-warning --fresh-env --quiet docs site

test-cuda: .venv/.installed .venv/.tools
	"$(BIN)/pytest" tests/test_cuda.py

benchmark-gpu: .venv/.installed .venv/.tools
	"$(BIN)/python" -m benchmarks.speed.gpu "$(DATASET)"

.venv/bin/python:
	$(PYTHON) -m venv .venv

# setuptools would pack files that linger in build/ after their source is gone.
.venv/.installed: $(SOURCES) | .venv/bin/python
	rm -rf build
	$(PIP_INSTALL) .
	touch $@

.venv/.tools: setup.cfg | .venv/.installed
	$(PIP_INSTALL) '.[dev]' 'nnunetv2==2.8.1'
	touch $@

.venv/nnunet-2.9: | .venv/bin/python
	$(PIP_INSTALL) --no-deps --target $@ 'nnunetv2==2.9.2'
