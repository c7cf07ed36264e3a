PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
INSTALL := $(VENV)/bin/uv pip install --quiet --compile-bytecode --python $(RUN)
PYTEST := $(RUN) -m pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile
PIN := $(VENV)/bin/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate

.PHONY: demo test test-slow test-all lint peers benchmark docs pins

demo: $(VENV)/.ready
	$(RUN) examples/demo.py

test: $(VENV)/.ready
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.ready
	$(PYTEST) -m slow

test-all: $(VENV)/.ready
	$(PYTEST)

lint: $(VENV)/.ready
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

peers: $(VENV)/.ready
	$(INSTALL) --requirements requirements/peers.txt

benchmark: peers
	$(RUN) -m benchmarks.speed --write

docs: $(VENV)/.ready
	$(VENV)/bin/mkdocs build --quiet --strict

pins: $(VENV)/bin/uv
	$(PIN) pyproject.toml --extra dask --extra export --extra plot --group dev -o requirements/dev.txt
	$(PIN) --group peers --constraints requirements/dev.txt -o requirements/peers.txt

$(VENV)/bin/uv:
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet uv

$(VENV)/.ready: pyproject.toml requirements/dev.txt | $(VENV)/bin/uv
	$(INSTALL) --requirements requirements/dev.txt --editable .
	touch $@
