PYTHON ?= python3
BIN := .venv/bin
BIN_V4 := .venv-v4/bin
# The files that are left out import packages which only the full environment has.
CORE := -m core --ignore tests/adapters --ignore tests/storage/test_remote.py \
	--ignore-glob 'tests/test_*trials.py' --ignore tests/tracing --ignore tests/test_api.py --ignore tests/checks/training/test_training.py
# These import writers that use FSDP2, which the oldest torch lacks.
NEED_FSDP2 := checks/ranks/test_ranks checks/exports/test_verdicts convert/test_trainers \
	verifier/test_examination verifier/test_unproven_fixes watching/test_command
# As exact pins: a resolver that merely prefers low versions passes over a bound that cannot be met.
LOWEST = $(shell sed -nE '/^dependencies/,/^]/s/^ *"([a-z0-9_-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml)

# Packages are installed without compiling them, so what is imported must be compiled once and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-v4 test-lowest test-timm test-wheel trials lint docs sweep bench fuzz chromium servers

demo: .venv/ready
	$(BIN)/ckptdiff verify fixtures/gpt2-run || test $$? -eq 1
	rm -rf build/demo
	$(BIN)/ckptdiff repair fixtures/gpt2-run -o build/demo
	$(BIN)/ckptdiff compare build/demo fixtures/gpt2-base || test $$? -eq 1

# Without a network: make test PYTEST='-m "not hub"'
test: .venv/ready chromium servers
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(PYTEST)

test-v4: .venv-v4/ready
	$(BIN_V4)/python -m pytest -q -n auto --maxprocesses 4 $(CORE)

# The oldest Python, and every dependency at its lower bound. It needs micromamba, and CI skips it.
test-lowest: .venv-lowest/ready
	.venv-lowest/bin/python -m pytest -q $(CORE) $(NEED_FSDP2:%=--ignore tests/%.py) $(PYTEST)

# timm needs a torchvision that was built with its torch, so both come from conda-forge.
test-timm:
	@if command -v micromamba >/dev/null; then $(MAKE) .venv-timm/ready && \
		.venv-timm/bin/python -m pytest -q -k timm tests/test_folder_trials.py tests/checks/libraries/test_timm.py; \
	else echo "Not run: the tests of timm need micromamba" >&2; fi

# That environment has none of the other libraries' extras.
test-wheel: .venv-v4/ready
	$(BIN_V4)/python -m tests.wheel

trials: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m trials $(TRIALS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/ready
	$(BIN)/python -c "import ckptdiff; from ckptdiff.report.rules import rules_markdown as page; \
		print(page(ckptdiff.rules()), end='')" > docs/rules.md

sweep: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.sweep
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.run_sweep

bench: .venv/ready servers
	$(BIN)/python -m benchmarks $(BENCH)

fuzz: .venv/ready
	$(BIN)/pip install -q atheris==3.0.0
	$(BIN)/python -m fuzz $(TARGET)

# Where it cannot be installed, the browser tests skip; with CI=true they fail.
chromium:
	@.ci/install-chromium || echo "Chromium could not be installed; the browser tests need it" >&2

# Likewise for the tests against real servers.
servers:
	@$(MAKE) -s .servers/ready || echo "llama.cpp and Ollama could not be installed with micromamba" >&2

.servers/ready:
	micromamba create -y -q -p $(CURDIR)/.servers/llama -c conda-forge 'llama.cpp=9222=cpu*'
	micromamba create -y -q -p $(CURDIR)/.servers/ollama -c conda-forge 'ollama=0.24.0=cpu*'
	touch $@

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -r requirements-dev.txt transformers==5.27.1 -e .
	touch $@

.venv-v4/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv-v4
	$(BIN_V4)/pip install -q --no-compile transformers==4.57.6 -e '.[data,tensorboard]' \
		$$(grep -E '^(torch|accelerate|safetensors|hypothesis|pytest)' requirements-dev.txt)
	touch $@

# torch comes from conda-forge, as old releases from pip bring gigabytes of CUDA with them.
.venv-lowest/ready: pyproject.toml
	rm -rf .venv-lowest
	micromamba create -y -q -p $(CURDIR)/.venv-lowest -c conda-forge python=3.10 pip \
		'py$(filter torch==%,$(LOWEST))=cpu*'
	.venv-lowest/bin/pip install -q --no-compile $(filter-out torch==%,$(LOWEST)) -e . pyarrow==15.0.0 tensorboard==2.16.2 \
		pytest hypothesis pillow markdown-it-py
	touch $@

.venv-timm/ready: pyproject.toml requirements-dev.txt
	micromamba create -y -q -p $(CURDIR)/.venv-timm -c conda-forge python=3.11 pip 'torchvision=0.28.0=cpu*'
	.venv-timm/bin/pip install -q --no-compile timm==1.0.32 transformers==5.27.1 -e . \
		$$(grep -E '^(accelerate|peft|hypothesis|pytest=)' requirements-dev.txt)
	touch $@
