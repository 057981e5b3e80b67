PYTHON ?= python3
PIP_INSTALL = -m pip install --quiet --constraint constraints.txt

QUICK_TESTS = tests/training/test_own_loop.py tests/engines/test_gradients.py tests/algorithms/test_algorithms.py tests/rollouts \
	tests/samplers/test_sampler_contract.py tests/models/test_fast_paths.py tests/data/test_data_render.py tests/system \
	tests/rewards/test_reward_conventions.py tests/recipes/test_recipe_overrides.py tests/runs/test_resume_changes.py \
	tests/test_released.py tests/service/test_service_released.py
BARE_TESTS = tests/selftest tests/cli/test_bare_install.py tests/engines/test_gradients.py tests/samplers/test_sampling.py \
	tests/algorithms/test_distillation.py $(patsubst %,tests/models/test_%.py,fast_paths vision half_precision compiled_layers)
OLDEST_TESTS = $(filter-out $(BARE_TESTS),$(QUICK_TESTS)) tests/data/test_data_files.py tests/runs/test_trackers.py tests/environments \
	tests/compat/test_trl_trainer.py

# OLDEST_TORCH names a version to take in place of torch's floor, whose Linux wheel brings several GB of CUDA.
FLOORS = .venv/bin/python tests/floors.py --torch=$(OLDEST_TORCH)
OLDEST_INSTALL = .venv/bin/uv pip install --quiet --python .venv-oldest
# Only the modules that the tests import are compiled, and once.
OLDEST_PYTEST = PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 .venv-oldest/bin/pytest --numprocesses=2 --dist=loadfile
APART = openenv verifiers
SITE_PACKAGES = -c "import site; print(site.getsitepackages()[0])"

.PHONY: demo lint quick test test-slow test-cuda test-oldest test-installs test-environments test-ranks test-vllm test-heavy test-real test-cluster

demo: .venv-demo/installed
	.venv-demo/bin/truestep train quickstart

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-cache --no-logo
	.venv/bin/mypy

quick: lint
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses=2 --dist=loadfile $(QUICK_TESTS)

test: lint
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

test-slow: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest -m slow --numprocesses=2

test-cuda: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest -m "cuda and not real_model" --numprocesses=2

# First as on a GPU image, with none of the packages that only one feature needs.
test-oldest: .venv/installed .venv-oldest/torch$(OLDEST_TORCH)
	$(OLDEST_INSTALL) --exact $$($(FLOORS) --bare) hypothesis pytest pytest-xdist scipy
	$(OLDEST_INSTALL) --no-deps --editable .
	$(OLDEST_PYTEST) -m "not real_model and not ranks" $(BARE_TESTS)
	$(OLDEST_INSTALL) $$($(FLOORS)) openai --editable .
	$(OLDEST_INSTALL) --no-deps --constraint constraints.txt trl  # for its copies of real chat templates
	$(OLDEST_PYTEST) $(OLDEST_TESTS)

test-installs: .venv/installed
	.venv/bin/pytest -m installs --noconftest tests/test_installs.py

test-environments: $(APART:%=test-%)

.PHONY: $(APART:%=test-%)
$(APART:%=test-%): test-%: .venv-%/installed
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 .venv-$*/bin/python -m pytest -m $* tests/environments/test_$*.py

test-ranks: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest -m "ranks and not cluster" --numprocesses=2 --dist=loadfile

test-vllm: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest -m "vllm and not real_model and not ranks" --numprocesses=2 --dist=loadfile

# test-slow, test-cuda, test-ranks and test-vllm in one queue, so that no core waits for the last file of each.
test-heavy: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses=2 --dist=loadfile --durations=15 \
		-m "slow or ((cuda or vllm) and not real_model) or (ranks and not cluster)"

test-real: .venv/installed
	.venv/bin/pytest -m real_model

test-cluster: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest -m cluster

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(PIP_INSTALL) --editable .
	touch $@

# Where Python may not write bytecode, each process of the tests would compile the source again.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP_INSTALL) --editable ".[test]"
	.venv/bin/python $(PIP_INSTALL) --no-deps --upgrade --target .venv/verl verl==0.9.1  # apart: it has a `tests`
	.venv/bin/python -m compileall -q src
	touch $@

# Each holds only its own packages, and finds all others in .venv.
$(APART:%=.venv-%/installed): .venv-%/installed: constraints-%.txt | .venv/installed
	.venv/bin/python -m venv --clear --without-pip .venv-$*
	echo "import site; site.addsitedir('$$(.venv/bin/python $(SITE_PACKAGES))')" > "$$(.venv-$*/bin/python $(SITE_PACKAGES))/base.pth"
	.venv/bin/uv pip install --quiet --python .venv-$* --no-deps --requirement $<
	touch $@

# By pip, whose settings may name a build for the CPU.
.venv-oldest/torch$(OLDEST_TORCH): pyproject.toml | .venv/installed
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --no-compile --no-deps $(filter torch==%,$(shell $(FLOORS)))
	touch $@
