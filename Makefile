PREFIX ?= /usr/local
BIN := .venv/bin
# Only the step that traces gets root, and it leaves no root-owned caches in the checkout.
ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=CI,NO_COLOR) \
	env PYTHONDONTWRITEBYTECODE=1 HYPOTHESIS_STORAGE_DIRECTORY=/run/meshtrace-hypothesis

.PHONY: setup setup-dev demo lint userlands test test-kernels test-system test-projects mutants soak bench install uninstall

setup:
	@scripts/setup

setup-dev:
	@scripts/setup --dev

demo: setup
	@demo/run $(BIN)/meshtrace

lint: setup-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

userlands: setup
	@scripts/in-debian 12 true
	@scripts/in-debian 13 true

test: lint userlands
	$(ROOT) $(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

test-kernels: setup-dev
	$(BIN)/python -m tests.kernels $(ARGS)

test-system: setup-dev
	$(BIN)/pytest -v --timeout=7200 tests/system/scenarios.py $(ARGS)

test-projects: setup-dev
	$(ROOT) $(BIN)/pytest -q --timeout=1200 tests/real_projects.py $(ARGS)

mutants: setup-dev
	$(ROOT) $(BIN)/python -m tests.mutants $(ARGS)

soak: setup-dev
	$(ROOT) MESHTRACE_TEST_SOAK=1 $(BIN)/pytest -q -s tests/e2e/test_generated.py tests/e2e/test_comparison.py tests/e2e/test_signs_of_life.py tests/e2e/test_kills.py tests/e2e/test_crashes.py tests/e2e/test_limits.py $(ARGS)

bench: setup-dev
	$(ROOT) $(BIN)/python -m tests.bench $(ARGS)

install:
	scripts/install "$(PREFIX)"

uninstall:
	rm -rf "$(PREFIX)/lib/meshtrace" "$(PREFIX)/bin/meshtrace" /run/meshtrace /run/meshtrace-protect
