PYTHON ?= python3
VENV ?= .venv
# The extra for a GPU: cuda12 for a V100 or a CUDA 12 driver.
CUDA ?= cuda13
BIN := $(VENV)/bin
# Settings that hold OpenBLAS back would flatter kernelgen.
FAIR := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE
# Many tests start Python anew, and would compile every module each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo doc test test-slow compare test-opencl test-loopy test-gpu lint fuzz bench bench-gpu clean
.PRECIOUS: $(VENV)/with-%

demo: $(VENV)/installed
	$(FAIR) $(BIN)/python examples/matmul.py

test: $(VENV)/with-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m "not slow" $(PYTEST_FLAGS)

test-slow: $(VENV)/with-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m slow $(PYTEST_FLAGS)

# The generated code of the commit BEFORE against that of the working tree.
compare: $(VENV)/with-test $(VENV)/with-bench
	$(BIN)/python tools/generated/compare.py $(BEFORE)

# The OpenCL runtime alone. The race checks are left out, since they choose their own device.
test-opencl: $(VENV)/with-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal --targets opencl test/runtime test/dispatch/test_device_arrays.py \
		-k "(opencl or device_arrays) and not race" $(PYTEST_FLAGS)

# The programs that loopy itself builds. loopy needs an older islpy, so it gets an environment of its own.
test-loopy:
	$(MAKE) -s VENV=build/loopy-venv build/loopy-venv/with-loopy build/loopy-venv/with-pytest
	build/loopy-venv/bin/python -m pytest -q -n auto --dist worksteal test/real_loopy $(PYTEST_FLAGS)

test-gpu: $(VENV)/with-test $(VENV)/with-$(CUDA)
	PYTHON=$(BIN)/python tools/gpu-check $(PARTS)

doc: $(VENV)/with-doc
	$(BIN)/python -m sphinx -q -W --keep-going doc build/html

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: $(VENV)/with-test
	$(BIN)/python -m pytest -q -n auto --hypothesis-profile long -k "hypothesis or mutated"
	$(BIN)/python tools/fuzz.py

bench: $(VENV)/with-bench
	PYTHONPATH=examples $(FAIR) $(BIN)/python benchmarks/cpu.py
	PYTHONPATH=examples $(FAIR) $(BIN)/python benchmarks/functions.py
	$(BIN)/python benchmarks/host_programs.py
	$(BIN)/python benchmarks/calls.py
	$(BIN)/python benchmarks/packages/draw.py --numba
	$(BIN)/python benchmarks/checks.py
	PYTHONPATH=examples $(FAIR) $(BIN)/python benchmarks/automatic.py --chart doc/automatic.svg
	PYTHONPATH=examples $(FAIR) $(BIN)/python benchmarks/specialists.py
	PYTHONPATH=examples $(BIN)/python benchmarks/same_speed.py
	PYTHONPATH=examples $(BIN)/python benchmarks/never_slower.py
	PYTHONPATH=examples $(BIN)/python benchmarks/irregular.py
	PYTHONPATH=$(CURDIR)/examples $(BIN)/python benchmarks/emitted.py
	$(BIN)/python benchmarks/generation.py

bench-gpu: $(VENV)/with-$(CUDA)
	PYTHON=$(BIN)/python tools/gpu-check benchmarks automatic-benchmarks

clean:
	rm -rf $(VENV) build *.egg-info

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/with-%: $(VENV)/installed
	$(BIN)/python -m pip install -q --no-compile -e '.[$*]'
	touch $@
