ARG BASE=python:3.11-slim-bookworm
FROM $BASE

# OSMesa renders MuJoCo without a screen, for a judge or a person.
RUN apt-get update -q && apt-get install -qy --no-install-recommends libosmesa6 \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH_INDEX
COPY pyproject.toml constraints.txt /opt/pgkq/
COPY deploy/install.sh /opt/pgkq/deploy/
RUN /opt/pgkq/deploy/install.sh /opt/venv --dependencies-only

ARG APT
RUN if [ -n "$APT" ]; then apt-get update -q && apt-get install -qy --no-install-recommends $APT \
    && rm -rf /var/lib/apt/lists/*; fi
ARG PIP
RUN if [ -n "$PIP" ]; then set -f; \
    /opt/venv/bin/pip install --no-cache-dir --constraint /opt/pgkq/constraints.txt $PIP; fi

COPY . /opt/pgkq/
RUN /opt/pgkq/deploy/install.sh /opt/venv && chmod -R a+rX /opt/pgkq

# The containers run under the host user's id, which is unknown here, so any id may write these.
# Without the file in its home, Ray probes cloud metadata addresses.
RUN mkdir -m 1777 /state /shared /home/pgkq && echo '{}' > /home/pgkq/ray_bootstrap_config.yaml
ENV PATH=/opt/venv/bin:$PATH HOME=/home/pgkq USER=pgkq MUJOCO_GL=osmesa GRPC_VERBOSITY=NONE \
    PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1 \
    RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=/shared/ray-token \
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
USER 1000:1000
WORKDIR /home/pgkq
ENTRYPOINT ["python", "/opt/pgkq/deploy/roles.py"]
