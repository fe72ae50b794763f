# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t sharded-optim:cpu .
#   docker build -f docker/Dockerfile --target cuda -t sharded-optim:cuda .

FROM python:3.12-bookworm AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY sharded_optim sharded_optim
# The build lets the C++ kernels fail to compile, and an image should not.
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel . \
    && python -m zipfile --extract /wheel/*.whl /unpacked \
    && test -f /unpacked/sharded_optim/kernels/cpu/_native.abi3.so \
    && echo "$(echo /wheel/*.whl)[train,transformers,tensorboard]" > /wheel/requirements.txt
COPY .ci/constraints.txt /wheel/

FROM python:3.12-slim-bookworm AS base
# Debian drops a package's old versions, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home trainer \
    && install -d -o trainer -g trainer /home/trainer/runs
COPY launch/torchrun.sh launch/torchrun-elastic.sh /usr/local/bin/
WORKDIR /home/trainer
ENV PYTHONUNBUFFERED=1
# As process 1, Python would ignore a SIGTERM until it had a handler.
ENTRYPOINT ["tini", "--"]
CMD ["sharded-optim", "train", "--nproc", "auto"]

FROM base AS cpu
# constraints.txt has torch's version.
# hadolint ignore=DL3013
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir -c /wheel/constraints.txt \
        --index-url https://download.pytorch.org/whl/cpu torch \
    && pip install --no-cache-dir -c /wheel/constraints.txt -r /wheel/requirements.txt
USER 1000

# torch's wheel brings CUDA, NCCL and Triton, and the host brings the driver.
FROM base AS cuda
# Triton compiles its launchers with a C compiler. NCCL loads the verbs library and its providers
# for InfiniBand and RoCE, and without them it uses TCP between nodes and gives no warning.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir -c /wheel/constraints.txt -r /wheel/requirements.txt
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 1000
