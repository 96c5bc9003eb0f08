PYTHON ?= python3
NEWEST_PYTHON ?= PYENV_VERSION=3.12 python3.12
TORCH := torch==2.14.1 torchvision==0.29.1
FLOORS := torch==2.11.0 torchvision==0.26.0 transformers==5.17.0 megatron-core==0.16.1
PYTEST := -m pytest --numprocesses 2 --dist worksteal
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*)

.PHONY: docs demo example test test-full test-quick test-newest test-oldest test-same test-browser test-lmms-eval test-slurm test-vllm lint bench gpu-trace gpu-check gpu-test

demo: .venv/ready
	.venv/bin/python -m examples.demo

example: .venv/ready
	.venv/bin/python -m examples.smolvlm_mpo $(if $(FASHION_MNIST),--data '$(FASHION_MNIST)')

test-quick: .venv/ready
	OMP_NUM_THREADS=1 .venv/bin/python $(PYTEST) -m "quick and not slow"

test: .venv/ready
	OMP_NUM_THREADS=1 .venv/bin/python $(PYTEST) -m "not slow"

# What is repeated on other versions of the libraries. Most saving tests check only our own handling of files.
PARITY_TESTS := tests/compat tests/models tests/release tests/jobs/test_conversion.py tests/jobs/test_stock_megatron.py tests/drafts/test_training.py \
	$(addprefix tests/training/test_,gradients.py resume.py lora.py lora_options.py optimizer.py rollouts.py) \
	$(addprefix tests/faults/test_saving.py::test_,a_bounded_number_of_bad_steps_is_skipped_on_all_ranks an_asynchronous_checkpoint_holds_its_own_step) \
	-k "not memory and not command_line and not bit_exact and not both_exports and not any_split"

# Python 3.11 gets megatron-core 0.16, and 3.12 the newest that is supported.
test-newest: .venv-newest/ready
	OMP_NUM_THREADS=1 .venv-newest/bin/python $(PYTEST) -m versions tests/compat tests/release tests/training/test_gradients.py

test-full: test .venv-newest/ready
	OMP_NUM_THREADS=1 .venv/bin/python $(PYTEST) -m slow
	OMP_NUM_THREADS=1 .venv-newest/bin/python $(PYTEST) $(PARITY_TESTS)

test-oldest: .venv-oldest/ready
	OMP_NUM_THREADS=1 .venv-oldest/bin/python $(PYTEST) \
		tests/faults/test_data.py tests/data/test_media.py $(PARITY_TESTS)

# BASE is the commit to compare with. Its results are kept in build/same-runs.
test-same: .venv/ready
	.venv/bin/python -m tests.release.same_runs $$(git rev-parse --short $(BASE)) build/same-runs/$$(git rev-parse --short $(BASE))

# It needs chromium, chromedriver, firefox and geckodriver on PATH.
test-browser: .venv/ready
	.venv/bin/pip install --quiet selenium
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest tests/browser/in_browsers.py

# LMMS_EVAL is the `lmms-eval` command of an environment of its own. It needs VLLM too.
test-lmms-eval: .venv/ready
	VLLM='$(VLLM)' LMMS_EVAL='$(LMMS_EVAL)' OMP_NUM_THREADS=1 .venv/bin/python -m pytest tests/benchmarking/with_lmms_eval.py

# It needs Debian's slurm-wlm and munge, and root.
test-slurm: .venv/ready
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest tests/slurm/on_a_real_slurm.py

# VLLM is the `vllm` command of an environment of its own. tests/vllm/serving.py has the build that was tested.
test-vllm: .venv/ready
	VLLM='$(VLLM)' OMP_NUM_THREADS=1 .venv/bin/python -m pytest -rP tests/vllm/on_a_real_vllm.py

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/ready
	.venv/bin/python -m docs.generate

bench: .venv/ready
	.venv/bin/pip install --quiet liger-kernel
	.venv/bin/python -m benchmarks.attention
	.venv/bin/python -m benchmarks.head
	.venv/bin/python -m benchmarks.draft_head
	.venv/bin/python -m benchmarks.step
	.venv/bin/python -m benchmarks.sharing
	.venv/bin/python -m benchmarks.online
	.venv/bin/python -m benchmarks.staleness
	.venv/bin/python -m benchmarks.judge
	.venv/bin/python -m benchmarks.planning
	.venv/bin/python -m benchmarks.data
	.venv/bin/python -m benchmarks.saving

# TRACE takes recipes and flags, as in TRACE='qwen3_vl_8b_mpo --seq-length 16384'.
gpu-trace: .venv/ready
	.venv/bin/python -m benchmarks.trace $(TRACE)

# These two use the Python that is active and install nothing, because a GPU node's torch is its own.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

gpu-test:
	$(PYTHON) -m pytest --gpu

.venv/ready: $(BUILD_INPUTS)
	test -d .venv || $(PYTHON) -m venv .venv
	.venv/bin/pip install $(TORCH) --editable '.[dev]'
	touch $@

.venv-newest/ready: $(BUILD_INPUTS)
	test -d .venv-newest || $(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install $(TORCH) 'megatron-core>=0.21' av num2words peft trl pytest pytest-timeout pytest-xdist --editable .
	touch $@

.venv-oldest/ready: $(BUILD_INPUTS)
	test -d .venv-oldest || $(NEWEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install $(FLOORS) av num2words peft trl pytest pytest-timeout pytest-xdist --editable .
	touch $@
