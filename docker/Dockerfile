# From the repository's root: docker build -f docker/Dockerfile -t dist-ckpt .
FROM python:3.11-slim

# torch is most of the image, so it has a layer that a change to the source leaves alone.
ARG TORCH="torch==2.13.0"
RUN pip install --no-cache-dir ${TORCH}

WORKDIR /app
COPY pyproject.toml README.md LICENSE ./
COPY dist_ckpt dist_ckpt
RUN pip install --no-cache-dir . && useradd --create-home --uid 1000 trainer
COPY launch launch
USER 1000

# No shell in front of it: a container's SIGTERM goes to its first process only.
ENTRYPOINT ["dist-ckpt"]
CMD ["--help"]
