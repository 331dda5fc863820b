# From the repository's root: docker build -f deploy/Dockerfile -t duplex .
FROM python:3.12-slim

# Triton builds a small launcher with the C compiler. tini collects the children of a front end that has died.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev tini && rm -rf /var/lib/apt/lists/*

# PyTorch's wheel brings CUDA's libraries. PyPI's is for CUDA 13, which needs driver 580. For an older driver:
#   --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126
ARG TORCH_INDEX
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.13.0

WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY duplex duplex
COPY server server
COPY clients clients
RUN pip install --no-cache-dir '.[cascade,mcp,tracing,webrtc]'

RUN useradd --create-home --uid 1000 duplex && install -d -o duplex /models /agent
USER 1000
WORKDIR /home/duplex
ENV DUPLEX_HOST=0.0.0.0 DUPLEX_LOG_FORMAT=json HF_HOME=/models DUPLEX_CACHE_DIR=/models/duplex
# GKE mounts the driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
EXPOSE 8998
ENTRYPOINT ["tini", "--", "duplex"]
CMD ["serve"]
