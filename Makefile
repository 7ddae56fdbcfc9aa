# Each target sets up .venv if it has to. Pass flags like this: make run ARGS="--recipe fast"
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo run test lint lab gpu

demo: .venv/run.stamp
	$(BIN)/python main.py --data demo $(ARGS)

run: .venv/run.stamp
	$(BIN)/python main.py $(ARGS)

# Most tests are too small to keep two threads busy, so two workers with one each finish sooner.
# Freed memory is kept, in huge pages, which spares new tensors their page faults. ARGS='-m ""' runs them all.
test: export OMP_NUM_THREADS = 1
test: export GLIBC_TUNABLES = glibc.malloc.trim_threshold=2000000000:glibc.malloc.mmap_max=0:glibc.malloc.hugetlb=1
test: .venv/dev.stamp
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow and not stock" $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lab: .venv/lab.stamp

# Check every GPU path, then time them beside airbench.
gpu: .venv/dev.stamp
	$(BIN)/python lab/gpu.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run.stamp: requirements.txt | $(BIN)/python
	$(BIN)/pip install -q -r requirements.txt
	touch $@

.venv/lab.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[lab]"
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[lab,dev]"
	touch $@
