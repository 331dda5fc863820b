# From the repository's root: docker build -f deploy/Dockerfile -t duplex .
FROM python:3.12-slim

# Triton builds a small launcher with the C compiler. PyTorch's wheel brings CUDA's libraries.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir torch==2.13.0

WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY duplex duplex
COPY server server
COPY clients clients
RUN pip install --no-cache-dir '.[cascade,webrtc]'

RUN useradd --create-home --uid 1000 duplex && install -d -o duplex /models
USER 1000
WORKDIR /home/duplex
ENV DUPLEX_HOST=0.0.0.0 DUPLEX_LOG_FORMAT=json HF_HOME=/models DUPLEX_CACHE_DIR=/models/duplex
EXPOSE 8998
ENTRYPOINT ["duplex"]
CMD ["serve"]
