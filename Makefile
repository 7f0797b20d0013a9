# Every target sets up what it needs, under .venv and .venv-protos.
PYTHON ?= python3
BIN := .venv/bin
ARGS ?=

PROTO := protos/pagewarden/v1/inference.proto
PYTHON_OUT := clients/python
GO_OUT := clients/go
GO_MODULE := pagewarden.invalid/pagewarden
PROTOC_GEN_GO := v1.36.12
PROTOC_GEN_GO_GRPC := v1.6.2
GO_PLUGINS := .venv-protos/go-$(PROTOC_GEN_GO)-$(PROTOC_GEN_GO_GRPC)
GO_OPTIONS := module=$(GO_MODULE),M$(PROTO:protos/%=%)=$(GO_MODULE)/pagewardenv1
KERNEL_SOURCES := CMakeLists.txt $(shell find engine/pagewarden_engine/backends/cpu/csrc -type f)
FROM_SOURCE := PYTHONPATH="$(CURDIR)/engine:$(CURDIR)/service:$(CURDIR)/clients/python:$$PYTHONPATH" \
	"$$(test -x $(BIN)/python && echo $(BIN)/python || echo $(PYTHON))"

.PHONY: run test test-gpu has-torch flash-layer lint lint-go format simulate soak bench bench-gpu
.PHONY: install protos check-protos clean

run: install  ## Serve the default model. Flags go in ARGS="--model ..."
	$(BIN)/pagewarden serve $(ARGS)

# A file's tests share their servers, so each file stays in one process.
test: install
	$(BIN)/pytest --ignore=tests/interop --numprocesses=2 --dist=loadfile $(ARGS)

# With no GPU, it runs what it can and lists the rest.
test-gpu: has-torch
	$(FROM_SOURCE) -m pytest --confcutdir=tests/gpu tests/gpu $(ARGS)

# A GPU machine may have no network, so nothing is installed where torch already is.
has-torch:
	@test -x $(BIN)/python || $(PYTHON) -c "import torch" 2>/dev/null || $(MAKE) install

# flash-attn without its CUDA code, so that test-gpu can check our calls to it with no GPU.
flash-layer: install
	$(BIN)/pip install --quiet einops setuptools wheel
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE \
		$(BIN)/pip install --quiet --no-build-isolation --no-deps flash-attn==2.8.3

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-go:
	go -C clients/go vet -tags=interop ./...
	unformatted="$$(gofmt -d clients/go)" && test -z "$$unformatted" || { echo "$$unformatted"; exit 1; }

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

simulate: install  ## A million simulated requests
	$(BIN)/python -m tests.simulation $(ARGS)

soak: install  ## Ten minutes of overload, cancels and worker kills, on loopback
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench: install  ## LLAMA_SERVER=path compares with llama.cpp
	$(BIN)/python -m benchmarks.compare $(if $(LLAMA_SERVER),--llama-server "$(LLAMA_SERVER)") $(ARGS)

bench-gpu: has-torch
	$(FROM_SOURCE) -m benchmarks.gpu $(ARGS)

bench-%: install  ## The others in docs/benchmarks.md
	$(BIN)/python -m $(subst /,.,$(basename $(wildcard benchmarks/*/$*.py benchmarks/$*))) $(ARGS)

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

$(GO_PLUGINS): .venv-protos/installed
	rm -f .venv-protos/go-*
	GOBIN="$(CURDIR)/.venv-protos/bin" go install google.golang.org/protobuf/cmd/protoc-gen-go@$(PROTOC_GEN_GO)
	GOBIN="$(CURDIR)/.venv-protos/bin" go install google.golang.org/grpc/cmd/protoc-gen-go-grpc@$(PROTOC_GEN_GO_GRPC)
	touch $@

protos: .venv-protos/installed $(GO_PLUGINS)  ## Needs Go
	mkdir -p $(PYTHON_OUT)/pagewarden/v1 $(GO_OUT)
	PATH="$(CURDIR)/.venv-protos/bin:$$PATH" python -m grpc_tools.protoc --proto_path=protos \
		--python_out=$(PYTHON_OUT) --grpc_python_out=$(PYTHON_OUT) \
		--mypy_out=quiet:$(PYTHON_OUT) --mypy_grpc_out=quiet:$(PYTHON_OUT) \
		--go_out=$(GO_OUT) --go_opt=$(GO_OPTIONS) --go-grpc_out=$(GO_OUT) --go-grpc_opt=$(GO_OPTIONS) \
		--include_source_info --descriptor_set_out=$(PYTHON_OUT)/pagewarden/v1/inference.binpb \
		$(PROTO)

check-protos:  ## Fails if the generated code is stale
	rm -rf build/protos
	$(MAKE) --no-print-directory protos PYTHON_OUT=build/protos GO_OUT=build/protos
	diff -r build/protos/pagewardenv1 $(GO_OUT)/pagewardenv1
	diff -r -x __init__.py -x __pycache__ build/protos/pagewarden/v1 $(PYTHON_OUT)/pagewarden/v1

# Outside programs for the checks that need them. They are cached outside the repository.
TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/pagewarden/tools
CONDA_TOOLS := buf grpcurl docker-compose etcd kubernetes-client kubernetes-server
COLLECTOR_MANIFEST := tests/interop/collector/manifest.yaml
COLLECTOR_RELEASE = $(shell sed -n 's/^  version: //p' $(COLLECTOR_MANIFEST))
TOOLS_PATH := $(TOOLS)/conda/bin:$(TOOLS)/collector:$(TOOLS)/prometheus/usr/bin

.PHONY: tools tools-path test-interop
tools: $(TOOLS)/prometheus/usr/bin/promtool
	@command -v micromamba >/dev/null || { echo "make tools needs micromamba" >&2; exit 1; }
	test "$$(cat $(TOOLS)/conda/wanted 2>/dev/null)" = "$(CONDA_TOOLS)" || { \
		micromamba create --yes --quiet --prefix $(TOOLS)/conda --channel conda-forge $(CONDA_TOOLS) && \
		echo "$(CONDA_TOOLS)" > $(TOOLS)/conda/wanted; }
	cmp -s $(COLLECTOR_MANIFEST) $(TOOLS)/collector/built.yaml || { \
		mkdir -p $(TOOLS)/collector && cd $(TOOLS)/collector && \
		go run go.opentelemetry.io/collector/cmd/builder@v$(COLLECTOR_RELEASE) \
			--config "$(CURDIR)/$(COLLECTOR_MANIFEST)" && \
		cp "$(CURDIR)/$(COLLECTOR_MANIFEST)" built.yaml; }

# conda-forge's prometheus lacks promtool, so Debian's is unpacked, which needs no root. Newer
# releases have promtool in a package of its own.
$(TOOLS)/prometheus/usr/bin/promtool: APT = -o Dir::State::Lists="$$PWD/lists" -o Dir::Cache="$$PWD"
$(TOOLS)/prometheus/usr/bin/promtool:
	mkdir -p $(TOOLS)/prometheus/apt/lists/partial
	if command -v apt-get >/dev/null; then \
		cd $(TOOLS)/prometheus/apt && apt-get -qq $(APT) update && \
		apt-get -qq $(APT) download '?name(^prometheus$$)' '?name(^promtool$$)' && \
		for package in *.deb; do dpkg-deb --extract $$package .. || exit; done; \
	else echo "No apt-get: put prometheus and promtool on PATH yourself" >&2; fi
	rm -r $(TOOLS)/prometheus/apt

tools-path:
	@echo $(TOOLS_PATH)

test-interop: install tools  ## The tests that run outside programs. Needs Go and micromamba
	PATH="$(TOOLS_PATH):$$PATH" $(BIN)/pytest tests/interop $(ARGS)

clean:
	rm -rf .venv .venv-protos build dist
