# Two images. From the root of the checkout:
#   docker build -f scripts/launch/Dockerfile --target prep -t vltune-prep .
#   docker build -f scripts/launch/Dockerfile --target train -t vltune-train .
ARG CUDA=12.8.1

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
WORKDIR /source
COPY scripts/setup.sh scripts/
COPY scripts/packages scripts/packages
RUN scripts/setup.sh build
COPY . .
RUN make -j"$(nproc)" install PREFIX=/opt/vltune && scripts/package/bundle.sh /opt/vltune

FROM ubuntu:24.04 AS prep
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/vltune /opt/vltune
ENV PATH=/opt/vltune/bin:$PATH
CMD ["vltune-prep", "--help"]

# The base brings cuBLASLt and NCCL. PyTorch is here only for torchrun, so its CPU build will do.
FROM nvidia/cuda:${CUDA}-runtime-ubuntu24.04 AS train
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates procps python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/launcher \
    && /opt/launcher/bin/pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch
COPY --from=build /opt/vltune /opt/vltune
ENV PATH=/opt/vltune/bin:/opt/launcher/bin:$PATH
CMD ["vltune-train", "--help"]
