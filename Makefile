PYTHON ?= python3
VENV ?= .venv
# More flags for the quickstart, as in: make quickstart FLAGS="--offload cpu"
FLAGS ?=
BIN := $(VENV)/bin
# Each worker keeps its own ranks, so more of them take more memory. Idle threads must not spin.
WORKERS ?= 2
PYTEST = OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n $(WORKERS) --dist loadfile
BUILD_INPUTS := pyproject.toml .ci/constraints.txt $(wildcard sharded_optim/kernels/cpu/*.h) \
	sharded_optim/kernels/cpu/module.cpp

.PHONY: quickstart test test-slow test-old-libraries test-projects lint bench gpu-check gpu-rehearsal

quickstart: $(VENV)/.installed-train
	$(BIN)/sharded-optim train --model HuggingFaceTB/SmolLM2-135M --nproc auto $(FLAGS)

test: $(VENV)/.installed-dev $(VENV)/.timm
	$(PYTEST)

test-slow: $(VENV)/.installed-dev $(VENV)/.timm
	$(PYTEST) -m slow

# The tests that touch torch's private API, its groups and its gradients, on another torch. It is
# installed beside the usual one, with its own Triton. TESTS=tests runs the whole suite.
TESTS ?= tests/gradients tests/state tests/sharding tests/engine tests/optimizers/test_scaler.py \
	tests/optimizers/test_as_torch.py tests/quant/test_quantized_handling.py \
	tests/weights/test_training.py tests/weights/test_reading_and_editing.py \
	tests/integrations/test_stage3.py tests/kernels/test_compilation.py
test-torch-%: $(VENV)/.installed-dev $(VENV)/.timm $(VENV)/torch-%/.installed
	PYTHONPATH=$(abspath $(VENV))/torch-$* $(PYTEST) $(TESTS)

# The hub's pytest plugin is that of the newer hub, and does not load beside the older.
test-old-libraries: $(VENV)/.installed-dev $(VENV)/old-libraries/.installed
	PYTHONPATH=$(abspath $(VENV))/old-libraries $(PYTEST) -p no:huggingface_hub \
		$(addprefix tests/integrations/,test_transformers.py test_accelerate.py test_meta_loading.py)

# Other people's DeepSpeed projects, under `sharded-optim run`. Each has an environment of its own.
# As in: make test-projects PROJECTS="swift openrlhf" STAGES=2
PROJECTS ?= accelerate llamafactory openrlhf swift
STAGES ?= 2 3
PROJECT_ENVS ?= $(VENV)/projects
test-projects: $(PROJECTS:%=$(PROJECT_ENVS)/%/.installed)
	PROJECT_ENVS="$(abspath $(PROJECT_ENVS))" PROJECTS="$(PROJECTS)" STAGES="$(STAGES)" \
		$(PROJECT_ENVS)/shared/bin/pytest -v -rP --durations=0 tests/projects/matrix.py $(FLAGS)

# In the environment that PYTHON belongs to, as in: make gpu-check GROUPS="kernels nccl" OUT=report
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(if $(GROUPS),--groups $(GROUPS)) $(if $(OUT),--output "$(OUT)") $(FLAGS)

gpu-rehearsal: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.gpu_check --rehearse

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PATH="$(abspath $(BIN)):$$PATH" .ci/lint-deployment

# DeepSpeed builds its kernels with the ninja that it finds on PATH.
bench: export PATH := $(abspath $(BIN)):$(PATH)
bench: $(VENV)/.installed-dev $(VENV)/.timm
	$(BIN)/pip install -c .ci/constraints.txt deepspeed bitsandbytes torchao
	$(BIN)/python -m benchmarks.step
	$(BIN)/python -m benchmarks.training_step
	$(BIN)/python -m benchmarks.stage3
	$(BIN)/python -m benchmarks.offload
	$(BIN)/python -m benchmarks.on_disk overlap --no-peer
	$(BIN)/python -m benchmarks.on_disk capped
	$(BIN)/python -m benchmarks.checkpoint
	$(BIN)/python -m benchmarks.loading
	$(BIN)/python -m benchmarks.data_memory
	$(BIN)/python -m benchmarks.plan
	$(BIN)/python -m benchmarks.quality
	$(BIN)/python -m benchmarks.limits
	$(BIN)/python -m benchmarks.host
	$(BIN)/python -m benchmarks.lora_step
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.muon_step
	$(BIN)/python -m benchmarks.muon_curves
	for suite in rules quantization quantized-base lora rates; do $(BIN)/python -m benchmarks.finetune $$suite || exit; done

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Only its LAMB is used. Its dependencies would bring torchvision, and with that another torch.
$(VENV)/.timm: | $(BIN)/pip
	$(BIN)/pip install --no-deps timm
	touch $@

$(VENV)/.installed-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install -c .ci/constraints.txt -e ".[$*]"
	touch $@

.PRECIOUS: $(VENV)/torch-%/.installed
$(VENV)/torch-%/.installed: | $(BIN)/pip
	$(BIN)/pip install --no-compile --upgrade --target $(@D) "torch==$*.*"
	touch $@

$(VENV)/old-libraries/.installed: .ci/old-libraries.txt | $(BIN)/pip
	$(BIN)/pip install --no-compile --no-deps --upgrade --target $(@D) -r $<
	touch $@

# One torch serves all projects. This package is not built there: they run it from the checkout.
$(PROJECT_ENVS)/shared/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile -c .ci/constraints.txt \
		torch numpy hjson packaging psutil pydantic safetensors pytest pytest-timeout
	touch $@

# A project's own list of requirements would bring packages that need a GPU, and a torch for one.
SITE = -c "import site; print(site.getsitepackages()[0])"
$(PROJECT_ENVS)/%/.installed: tests/projects/requirements/%.txt $(PROJECT_ENVS)/shared/.ready
	$(PYTHON) -m venv --without-pip $(@D)
	$(PROJECT_ENVS)/shared/bin/python $(SITE) > "$$($(@D)/bin/python $(SITE))/shared.pth"
	$(@D)/bin/python -m pip install --no-compile --no-warn-conflicts -c .ci/constraints.txt -r $<
	$(@D)/bin/python -m pip install --no-compile --no-deps $$(sed -n 's/^# project: //p' $<)
	touch $@
