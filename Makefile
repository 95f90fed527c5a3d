# Needs only Python 3.11 or later. For another interpreter: make test PYTHON=python3.13
PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python

.PHONY: demo test lint benchmarks

# $(call environment,MODULES,REQUIREMENT) installs the requirement if the modules are not there.
define environment
	@test -x $(RUN) || $(PYTHON) -m venv $(VENV)
	@$(RUN) -c "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))" $(1) \
		|| { $(RUN) -m ensurepip >/dev/null && $(RUN) -m pip install --quiet --editable '$(2)'; }
endef

# A trend and a yearly cycle in the Mauna Loa record, with no method and no starting values.
demo:
	$(call environment,downslope click numpy pyarrow,.)
	$(RUN) -m downslope fit examples/co2.csv \
		'co2 ~ level + rise*(year - 1980) + bend*(year - 1980)^2 + s*sin(2*pi*year) + c*cos(2*pi*year)'

test:
	$(call environment,downslope dask hypothesis openpyxl pandas polars pytest statsmodels xdist,.[test])
	$(RUN) -m pytest -n 2

lint:
	$(call environment,downslope importlinter mypy ruff,.[lint])
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports

# A quarter of an hour, 25 GB of disk, and a machine with nothing else to do.
benchmarks:
	$(call environment,downslope dask faiss glum jax lmfit optax torch vowpalwabbit,.[bench])
	$(RUN) -m benchmarks --write
