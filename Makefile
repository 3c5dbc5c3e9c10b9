# Needs only make and Python 3.11+. Each target sets up what it uses; see docs/testing.md.
PYTHON ?= python3
SCRIPTS := scripts/docs scripts/pack-torchrun scripts/pin scripts/screenshot scripts/setup scripts/test
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test lint docs bench services venv

demo:
	@$(PYTHON) scripts/setup --core
	@.venv/bin/python examples/demo.py

test: venv
	@.venv/bin/python scripts/test

lint: venv
	.venv/bin/ruff check . $(SCRIPTS)
	.venv/bin/ruff format --check . $(SCRIPTS)
	.venv/bin/mypy --strict src $(wildcard plugins/*/src)
	.venv/bin/lint-imports

docs: venv
	NO_MKDOCS_2_WARNING=1 .venv/bin/mkdocs build

bench: venv
	@.venv/bin/python benchmarks/run.py

services:
	@services/install

venv:
	@$(PYTHON) scripts/setup
