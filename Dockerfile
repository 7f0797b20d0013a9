# Two images: `--target cpu`, the default, and `--target cuda`. See docs/operations.md.
# The classic builder builds every stage above its target, so all of cpu's come first.

FROM ubuntu:24.04 AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl python3 \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:$PATH

FROM base AS toolchain
RUN apt-get update && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv
ENV PIP_NO_CACHE_DIR=1 PAGEWARDEN_REQUIRE_KERNELS=1
WORKDIR /src
RUN python3 -m venv /opt/venv

FROM toolchain AS build
COPY . .
RUN pip install --constraint constraints.txt ".[cpu]"

FROM base AS runtime
RUN useradd --uid 10001 --user-group --home-dir /cache --create-home pagewarden
ENV HF_HOME=/cache/huggingface \
    PAGEWARDEN_LISTEN=0.0.0.0:50051 \
    PAGEWARDEN_GATEWAY_LISTEN=0.0.0.0:8000 \
    PAGEWARDEN_METRICS_LISTEN=0.0.0.0:9464
VOLUME /cache
EXPOSE 8000 50051 9464
# Over HTTP, which still answers when the gRPC port wants TLS. The first start downloads a model.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m \
    CMD curl --fail --silent --noproxy '*' "http://127.0.0.1:${PAGEWARDEN_METRICS_LISTEN##*:}/readyz"
ENTRYPOINT ["pagewarden"]
CMD ["serve"]

FROM runtime AS cpu
COPY --from=build /opt/venv /opt/venv
USER 10001:10001

# torch has a stage of its own, so that a change of source neither fetches it nor compiles
# flash-attn again.
FROM toolchain AS torch
COPY constraints.txt .
RUN pip install --constraint constraints.txt torch

# The toolkit's major version must be that of the CUDA which torch was built for.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS flash-attn
RUN apt-get update && apt-get install --yes --no-install-recommends python3-dev
COPY --from=torch /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
RUN pip install ninja numpy packaging psutil setuptools wheel
ARG FLASH_ATTN_CUDA_ARCHS="80;90"
ARG MAX_JOBS=4
RUN FLASH_ATTENTION_FORCE_BUILD=TRUE \
    pip wheel --no-build-isolation --no-deps --wheel-dir /wheels flash-attn==2.8.3.post2

FROM torch AS build-cuda
COPY . .
COPY --from=flash-attn /wheels /wheels
RUN pip install --constraint constraints.txt ".[server]" /wheels/*.whl

FROM runtime AS cuda
# Triton compiles a C launcher for each kernel at run time. torch brings CUDA's libraries.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build-cuda /opt/venv /opt/venv
# Naming the device makes a missing GPU an error. Some clusters mount the driver in /usr/local.
ENV PAGEWARDEN_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    TRITON_CACHE_DIR=/cache/triton
USER 10001:10001

# A build with no --target makes the last stage.
FROM cpu AS default
