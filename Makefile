PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint smoke speed gpu docs install

demo: install
	$(BIN)/spillover transfer demo

# The tests start many processes, which would each compile the source if bytecode is not written.
test: install
	$(BIN)/python -m compileall -q attacks bench conf datamodules defenses spillover
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each job against the expectations in its preset. tests/test_real.py trains and detects on CIFAR-100.
ifdef SPILLOVER_DATA
smoke: PHOTOS := "data=$(SPILLOVER_DATA)/nips2017" limit=8
endif
smoke: install
	rm -rf runs/smoke
	$(BIN)/spillover transfer smoke $(PHOTOS)
	$(BIN)/spillover evaluate smoke $(PHOTOS)
	$(BIN)/spillover train smoke
	$(BIN)/spillover detect smoke
	$(BIN)/spillover report runs/smoke/transfer runs/smoke/evaluate runs/smoke/detect out=runs/smoke/report

speed: install
	$(BIN)/spillover speed

# Checks the CUDA path and times it, with no download.
gpu: install
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'no CUDA device'"
	$(BIN)/pytest tests/attacks/test_gpu.py
	$(BIN)/spillover speed gpu
	$(BIN)/spillover speed gpu features=attacks attacks=mi-fgsm steps=10 compile=true model=resnet18

# Regenerates the tables of settings and components in docs/reference.
docs: install
	$(BIN)/python docs/generate.py

install: .venv/installed

# torchattacks is the peer in tests and benchmarks. It pins a `requests` too old for wandb.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	$(BIN)/pip install --no-deps torchattacks==3.5.1
	touch $@
