# Every target installs what it needs into VENV, so Python and make are the only prerequisites.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin

.PHONY: test demo benchmark lint docs notebooks

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -n $(WORKERS) $(ARGS)

demo: $(VENV)/installed-examples
	$(BIN)/python examples/denoise.py $(ARGS)

benchmark: $(VENV)/installed-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/installed-docs
	$(BIN)/mkdocs build --strict --site-dir output/manual

notebooks: $(VENV)/installed-notebooks
	PATH="$(abspath $(BIN)):$$PATH" jupyter-execute $(ARGS) notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that pip runs again only when the requirements change.
$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
