PYTHON ?= python3
# With an NVIDIA GPU, set-up installs Unsloth and vLLM as well.
EXTRAS ?= dev$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,unsloth,vllm)
INSTALL = -m pip install --quiet --no-compile
STOCK_TRL = .venv/peers/trl-1.14.2

.PHONY: setup demo test test-stack lint bench

setup: .venv/installed

demo: .venv/installed
	.venv/bin/python train_grpo.py --config configs/demo.yaml $(ARGS)

test: .venv/installed $(STOCK_TRL)
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 .venv/bin/python -m pytest -n 2 --dist loadfile --ignore tests/stack $(ARGS)

test-stack: .venv-stack/installed
	CUDA_VISIBLE_DEVICES= .venv-stack/bin/python -m pytest tests/stack $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: .venv/installed $(STOCK_TRL) .venv/peers/trl-newest
	.venv/bin/python -m benchmarks.speed $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "grpokit needs Python 3.11 or newer: make PYTHON=...")'
	@echo "Installing into .venv. This takes a few minutes, once."
	$(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) -c constraints.txt -e '.[$(EXTRAS)]'
	.venv/bin/python -c 'import grpokit.training.grpo, grpokit.models.backends'  # proves the install, and compiles what is used
	touch $@

# Stock TRL, as the reference for the gradient tests and the benchmark. It runs on .venv's other packages.
$(STOCK_TRL): | .venv/installed
	.venv/bin/python $(INSTALL) --no-deps --target $@ trl==1.14.2

.venv/peers/trl-newest: | .venv/installed
	.venv/bin/python $(INSTALL) --no-deps --target $@ trl

# Unsloth's GPU code imports only beside a CUDA build of torch, even on a CPU. The newest torch that it allows is
# pinned here. vLLM wants another, so only its source is fetched, to check our calls against.
.venv-stack/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-stack
	grep -v '^torch==' constraints.txt > .venv-stack/constraints.txt
	.venv-stack/bin/python $(INSTALL) -c .venv-stack/constraints.txt torch==2.14.1 torchvision==0.29.1 -e '.[dev,unsloth]'
	.venv-stack/bin/python -m pip download --quiet --no-deps -c constraints.txt --dest .venv-stack/peers vllm
	touch $@
