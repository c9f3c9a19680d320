PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers

.PHONY: demo test peers

demo: .venv/installed
	$(BIN)/xraydet train experiment=demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q src # for the tests' subprocesses, even with PYTHONDONTWRITEBYTECODE
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

# Ultralytics and transformers, for benchmarks/, stay out of the environment that xraydet is developed in.
peers: $(PEERS)/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed

# Ultralytics asks for OpenCV's GUI build, which does not import on a server.
$(PEERS)/installed: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --editable '.[export]' --requirement benchmarks/peers.txt
	$(PEERS)/bin/pip uninstall --quiet --yes opencv-python
	$(PEERS)/bin/pip install --quiet --force-reinstall --no-deps opencv-python-headless
	touch $@
