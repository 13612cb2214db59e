MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8080
PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve bench gpu test test-all lint

serve: .venv/installed
	@exec $(BIN)/djl-llm serve "$(MODEL)" --port $(PORT)

bench: .venv/installed
	@exec $(BIN)/djl-llm bench "$(MODEL)"

gpu: .venv/installed
	$(BIN)/python -m benchmarks.gpu

test: .venv/installed
	$(BIN)/pytest

test-all: .venv/installed
	$(BIN)/pytest --all-hosts

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@
