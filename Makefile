# Needs only Python 3.15 or later. For another interpreter: make test PYTHON=/path/to/python
PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
PIP := $(RUN) -m pip --quiet --disable-pip-version-check

.PHONY: demo test lint check benchmarks environment

# A trend and a yearly cycle in the Mauna Loa record, with no method and no starting values.
demo: environment
	$(call install,)
	$(RUN) -m downslope fit examples/co2.csv \
		'co2 ~ level + rise*(year - 1980) + bend*(year - 1980)^2 + s*sin(2*pi*year) + c*cos(2*pi*year)'

test: environment
	$(call install,[test])
	$(RUN) -m pytest -n 2 --dist worksteal

lint: environment
	$(call install,[lint])
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports

# Both at once, since mypy alone would leave a core idle.
check: environment
	$(call install,[lint])
	$(MAKE) --jobs=2 --output-sync --keep-going lint test

# A quarter of an hour, 25 GB of disk, and a machine with nothing else to do.
benchmarks: environment
	$(call install,[bench])
	$(RUN) -m benchmarks --write

# Creates the virtual environment, or replaces one that another interpreter made.
IDENTITY := import sys; print(sys.version, sys.base_prefix)
environment:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' || { \
		echo "downslope needs Python 3.15 or later, but '$(PYTHON) --version' says: $$($(PYTHON) --version 2>&1)"; \
		echo "Name a newer interpreter, as in: make $(MAKECMDGOALS) PYTHON=python3.15"; \
		exit 1; } >&2
	@test "$$($(RUN) -c '$(IDENTITY)' 2>/dev/null)" = "$$($(PYTHON) -c '$(IDENTITY)')" \
		|| $(PYTHON) -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)

# $(call install,[EXTRAS]) installs this checkout, unless it is there with all that it now requires.
RECEIPT := { pwd; cat pyproject.toml; }
# pip would make bytecode on one core, for the libraries' own tests too, and none for a checkout.
BYTECODE := $(RUN) -m compileall -qq -j 0 -x /tests/
define install
	@{ $(RECEIPT) | cmp -s - $(VENV)/receipt && $(PIP) install --dry-run --no-index 'downslope$(1)' >/dev/null 2>&1; } \
		|| { echo "Installing into $(VENV)" && $(RUN) -m ensurepip >/dev/null \
		&& $(PIP) install --no-compile --editable '.$(1)' && $(RECEIPT) > $(VENV)/receipt \
		&& { $(BYTECODE) $(VENV)/lib || true; }; }
	@$(BYTECODE) src || true
endef
