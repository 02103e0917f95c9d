# From the repository's root, for CPUs and for NVIDIA GPUs:
#   docker build -f deploy/Dockerfile -t hanzo-engine .
#   docker build -f deploy/Dockerfile -t hanzo-engine:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM debian:bookworm-slim AS cpu

FROM nvidia/cuda:13.0.1-runtime-ubuntu24.04 AS cuda
# This has NVRTC and NCCL. Kernels are compiled as they are needed, which takes the headers too.
RUN apt-get update \
    && apt-get install -y --no-install-recommends cuda-cudart-dev-13-0 cuda-cccl-13-0 cuda-crt-13-0 \
    && rm -rf /var/lib/apt/lists/*

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
ARG DEVICE
ENV CUDARC_CUDA_VERSION=13000
RUN if [ "$DEVICE" = cuda ]; then features=nccl; fi \
    && cargo build --release --locked --package hanzo-engine-server --features "${features:-}"

FROM ${DEVICE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/*
# The cache is where other engines' images have it, so that the same volume works, but it belongs to this user.
RUN useradd --uid 10001 --create-home engine \
    && install -d -o engine -g engine /root/.cache/huggingface \
    && chmod 711 /root /root/.cache
COPY --from=build /source/target/release/hanzo-engine /usr/local/bin/
USER 10001
WORKDIR /home/engine
ENV HF_HOME=/root/.cache/huggingface HANZO_ENGINE_HOST=0.0.0.0
EXPOSE 8000 36900
HEALTHCHECK --start-period=10m \
    CMD curl -fs http://127.0.0.1:8000/health || curl -fs http://127.0.0.1:36900/health || exit 1
ENTRYPOINT ["hanzo-engine"]
CMD ["--help"]
