PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# Two processes of one thread each: most tests are too small to keep two threads busy.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: demo test lint test-quick test-slow test-notebooks bench families notebooks pictures docs

demo: .venv/core.installed
	$(BIN)/circuits toy
	$(BIN)/circuits confirm toy
	$(BIN)/circuits report gpt2 -o gpt2.html

# The linters work on one core, and so run beside the tests.
test: .venv/dev.installed
	$(MAKE) --no-print-directory --jobs 2 lint test-quick

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

test-quick: .venv/dev.installed
	$(PYTEST) -m "not slow and not notebook"

test-slow: .venv/dev.installed
	$(PYTEST) -m slow

test-notebooks: .venv/dev.installed
	$(PYTEST) -m notebook

# Each runs even if an earlier one missed a target.
bench: .venv/bench.installed
	status=0; for name in verdict commands sweep fused_kernels function_vector discovery explanation audit text large_models operations screen; do \
		$(BIN)/python benchmarks/$$name.py || status=1; \
	done; exit $$status

families: .venv/dev.installed
	$(BIN)/python tests/sweep_families.py

notebooks: .venv/notebooks.installed
	$(BIN)/jupyter lab notebooks

pictures: .venv/dev.installed
	$(BIN)/python docs/make_pictures.py

docs: .venv/docs.installed
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . site
	cp site/README.html site/index.html

.venv/core.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
