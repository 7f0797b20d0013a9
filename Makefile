# Every target sets up what it needs, under .venv and .venv-protos.
PYTHON ?= python3
BIN := .venv/bin
ARGS ?=

PROTO := protos/pagewarden/v1/inference.proto
PYTHON_OUT := clients/python
KERNEL_SOURCES := CMakeLists.txt $(shell find engine/pagewarden_engine/backends/cpu/csrc -type f)

.PHONY: run test lint format protos check-protos bench install clean

run: install  ## Serve the default model. Flags go in ARGS="--model ..."
	$(BIN)/pagewarden serve $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: install  ## LLAMA_SERVER=path compares with llama.cpp
	$(BIN)/python -m benchmarks $(if $(LLAMA_SERVER),--llama-server "$(LLAMA_SERVER)") $(ARGS)

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(KERNEL_SOURCES)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	PAGEWARDEN_REQUIRE_KERNELS=1 $(BIN)/pip install --constraint constraints.txt --editable ".[server,dev]"
	touch $@

# The generator has an environment of its own, because it pins an old protobuf.
.venv-protos/installed: protos/requirements.txt
	$(PYTHON) -m venv .venv-protos
	.venv-protos/bin/pip install --quiet --requirement $<
	touch $@

protos: .venv-protos/installed
	mkdir -p $(PYTHON_OUT)/pagewarden/v1
	PATH="$(CURDIR)/.venv-protos/bin:$$PATH" python -m grpc_tools.protoc --proto_path=protos \
		--python_out=$(PYTHON_OUT) --grpc_python_out=$(PYTHON_OUT) \
		--mypy_out=quiet:$(PYTHON_OUT) --mypy_grpc_out=quiet:$(PYTHON_OUT) \
		--include_source_info --descriptor_set_out=$(PYTHON_OUT)/pagewarden/v1/inference.binpb \
		$(PROTO)

check-protos:  ## Fails if the generated code is stale
	rm -rf build/protos
	$(MAKE) --no-print-directory protos PYTHON_OUT=build/protos
	diff -r -x __init__.py -x __pycache__ build/protos/pagewarden/v1 $(PYTHON_OUT)/pagewarden/v1

# Outside programs for the checks that need them. They are cached outside the repository.
TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/pagewarden/tools
CONDA_TOOLS := buf grpcurl

.PHONY: tools tools-path
tools:
	@command -v micromamba >/dev/null || { echo "make tools needs micromamba" >&2; exit 1; }
	test "$$(cat $(TOOLS)/conda/wanted 2>/dev/null)" = "$(CONDA_TOOLS)" || { \
		micromamba create --yes --quiet --prefix $(TOOLS)/conda --channel conda-forge $(CONDA_TOOLS) && \
		echo "$(CONDA_TOOLS)" > $(TOOLS)/conda/wanted; }

tools-path:
	@echo $(TOOLS)/conda/bin

clean:
	rm -rf .venv .venv-protos build dist
