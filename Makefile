PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin

.PHONY: serve test

# Without STUDIES, serves generated demo studies.
serve: .venv/installed
ifndef STUDIES
	$(BIN)/vessel-tumor demo .demo
endif
	$(BIN)/vessel-tumor serve "$${STUDIES:-.demo}" --port $(PORT)

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
