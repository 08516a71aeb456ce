PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup test lint docs demo

setup: .venv/installed-dev

.venv/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "autorisk needs Python 3.15: set PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),$(BIN)/pip install --quiet torch --index-url $(TORCH_INDEX))
	touch $@

# Installs autorisk with one of setup.cfg's extras.
.venv/installed-%: .venv/created setup.cfg pyproject.toml
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

test: setup
	.ci/install-system-packages
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy autorisk
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python -m docs.reference

data/complete_journey data/movielens: | .venv/installed-report
	$(BIN)/python -m benchmarks.download $(@F) data

data/demo/samples.csv: benchmarks/demo.py | data/complete_journey .venv/installed-report
	$(BIN)/python -m benchmarks.demo data/complete_journey/transactions.parquet $(@D)

# `monitor` ends with status 1 if it finds an alert, which is a result and no failure.
demo: .venv/installed-report data/demo/samples.csv
	rm -rf runs/demo
	$(BIN)/autorisk train configs/demo.yaml --out runs/demo
	$(BIN)/autorisk evaluate runs/demo
	$(BIN)/autorisk score runs/demo --samples data/demo/latest.csv --reasons 3 --out runs/demo/scores.csv
	$(BIN)/autorisk monitor runs/demo --samples data/demo/recent.csv --out runs/demo/monitor \
		|| test -f runs/demo/monitor/monitor.html
	@echo "Open runs/demo/report.html, runs/demo/scores.csv and runs/demo/monitor/monitor.html"
