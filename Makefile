PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin

.PHONY: serve test check-install

# Without STUDIES, serves generated demo studies.
serve: .venv/installed
ifndef STUDIES
	$(BIN)/vessel-tumor demo .demo
endif
	$(BIN)/vessel-tumor serve "$${STUDIES:-.demo}" --port $(PORT)

test: .venv/installed
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --check --no-cache .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

check-install: .venv/installed
	$(BIN)/python .ci/check_install.py

.venv/installed: pyproject.toml requirements.txt constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' || { \
		echo "vessel-tumor needs Python 3.11 or 3.12, and $(PYTHON) is neither. Name one: make PYTHON=python3.12" >&2; \
		exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# 3D Slicer's core, which tests/slicer/ needs.
.venv-slicer/installed: .ci/slicer-requirements.txt
	$(PYTHON) -m venv .venv-slicer
	.venv-slicer/bin/pip install --no-deps --no-compile --requirement $<
	touch $@
