PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test

demo: $(VENV)/plot.installed
	$(BIN)/mlkernel reproduce convex --quick

test: $(VENV)/test.installed
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

# One stamp for each extra, so that nothing is installed twice.
$(VENV)/%.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
