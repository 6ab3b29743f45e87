PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# One thread a worker: idle thread pools spin, and would starve the other workers.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
ARM_KERNELS := arithmetic convolutions fourier indexing loops narrow products random_graphs
ARM_TESTS := tests/arm $(ARM_KERNELS:%=tests/executors/native/test_%.py)
OPTIONAL_TESTS := tests/test_recipes.py tests/frontend/aten/test_detection.py tests/programs/test_ray.py tests/tasks/test_install.py

.PHONY: demo serving test test-newest test-arm test-arm-slice test-recipes lint bench

demo: $(VENV)/.has-models
	$(BIN)/python examples/demo.py

# An environment that runs saved files, without PyTorch.
SERVING ?= .venv-serving
serving:
	$(PYTHON) -m venv $(SERVING)
	$(SERVING)/bin/python -m pip install --quiet --requirement requirements-tasks.txt
	$(SERVING)/bin/python -m pip install --quiet --no-deps .

test: $(VENV)/.has-test
	$(PYTEST)

# The constraints pin the oldest PyTorch that is supported. This takes the newest of everything.
test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade torch --editable ".[test]"
	$(subst $(BIN),.venv-newest/bin,$(PYTEST))

# timm needs the PyTorch that torchvision was built for, so these have an environment of their own.
test-recipes:
	$(PYTHON) -m venv .venv-recipes
	.venv-recipes/bin/python -m pip install --quiet --editable ".[recipes]"
	.venv-recipes/bin/python -m pytest -m "" $(OPTIONAL_TESTS)

# Under qemu, on a baseline core and on one with every feature.
test-arm: $(VENV)/.has-test .arm/ready
	ARM_CORE=cortex-a53 $(PYTEST) $(ARM_TESTS)
	ARM_CORE=max $(PYTEST) $(ARM_TESTS)

test-arm-slice: $(VENV)/.has-test .arm/ready
	ARM_CORE=max $(PYTEST) --numprocesses 0 tests/arm/test_ops.py -k "not microkernel or x8"

.arm/ready: tests/arm/set_up.sh requirements-serving.txt | $(BIN)/python
	tests/arm/set_up.sh .arm $(BIN)/python
	touch $@

lint: $(VENV)/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-peers
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@
