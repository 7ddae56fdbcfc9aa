# Each target sets up .venv if it has to. Pass flags like this: make run ARGS="--recipe fast"
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo run test lint lab gpu

demo: .venv/run.stamp
	$(BIN)/python main.py --data demo $(ARGS)

run: .venv/run.stamp
	$(BIN)/python main.py $(ARGS)

test: .venv/dev.stamp
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lab: .venv/lab.stamp

# Check every GPU path, then time them beside airbench.
gpu: .venv/dev.stamp
	$(BIN)/python -c "import torch, sys; torch.cuda.is_available() or sys.exit('No CUDA device.')"
	$(BIN)/pip install -q --no-deps airbench
	$(BIN)/python -m pytest -m cuda
	$(BIN)/python lab/bench.py --compile $(if $(CIFAR10_DIR),--data "$(CIFAR10_DIR)") $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run.stamp: requirements.txt | $(BIN)/python
	$(BIN)/pip install -q -r requirements.txt
	touch $@

.venv/lab.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q ".[lab]"
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q ".[lab,dev]"
	touch $@
