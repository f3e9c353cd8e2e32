# Each target sets .venv up first. ARGS passes flags: make run ARGS="--port 8080"
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# Whatever the checks and tests load, it reaches neither AWS nor the real data folder.
ISOLATED := GPULEDGER_HOME="$(CURDIR)/.venv/scratch" AWS_EC2_METADATA_DISABLED=true \
	AWS_ACCESS_KEY_ID=testing AWS_SECRET_ACCESS_KEY=testing AWS_ENDPOINT_URL=http://127.0.0.1:9

.PHONY: run demo test check chaos

run: .venv/installed
	@exec $(BIN)/gpuledger serve $(ARGS)

demo: .venv/installed
	@exec $(BIN)/gpuledger demo $(ARGS)

test: .venv/installed-dev
	@$(ISOLATED) $(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

chaos: .venv/installed-dev
	@$(ISOLATED) $(BIN)/python -m tests.chaos $(ARGS)

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	@echo mypy; $(ISOLATED) $(BIN)/mypy
	@echo makemigrations --check; $(ISOLATED) DATABASE_URL= $(BIN)/gpuledger makemigrations --check --dry-run

# pip comes last into a new environment, so a half-made one is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "GPU Ledger needs Python 3.11 or later, which $(PYTHON) is not." \
			"Name one that is: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: requirements.txt pyproject.toml | $(BIN)/pip
	@echo "Installing the server's requirements into .venv"
	@$(PIP) --editable .
	@touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	@echo "Installing the test tools into .venv"
	@$(PIP) --requirement requirements-dev.txt
	@touch $@
