PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint mlserver peers

demo: .venv/installed
	$(BIN)/pixelaudit demo

# The tests' models are tiny, so processes share the cores better than threads do.
test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

mlserver: .venv-mlserver/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# A real model server for the tests. Its pins would clash with ours.
.venv-mlserver/installed:
	$(PYTHON) -m venv .venv-mlserver
	.venv-mlserver/bin/pip install --quiet 'mlserver==1.7.*' 'uvloop<0.22'
	touch $@

peers: .venv-peers/installed

# The same PyTorch as ours, so that both sides run the same kernels.
.venv-peers/installed: .venv/installed benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet $$($(BIN)/pip freeze | grep -iE '^(torch|torchvision|timm|scipy)==') 'setuptools<80' wheel
	.venv-peers/bin/pip install --quiet --editable . onnx scikit-learn eagerpy gitpython
	.venv-peers/bin/pip install --quiet --no-build-isolation visdom
	.venv-peers/bin/pip install --quiet --no-deps --requirement benchmarks/peers.txt
	touch $@
