# Targets: cpu (the default) and gpu serve; training also trains.
FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/sightrank/bin:$PATH \
    ORT_DISABLE_TELEMETRY=1 \
    PYTHONUNBUFFERED=1

FROM base AS build-cpu
WORKDIR /source
COPY . .
RUN python -m venv /opt/sightrank && pip install --no-cache-dir --constraint constraints.txt ".[postgres]"

FROM build-cpu AS build-gpu
RUN pip install --no-cache-dir --constraint constraints.txt ".[postgres,cuda]"

FROM build-cpu AS build-training
RUN pip install --no-cache-dir --constraint constraints.txt ".[postgres,train]"

FROM base AS runtime
RUN useradd --no-log-init --uid 10001 --home-dir /data --create-home sightrank
ENV SIGHTRANK_WORKSPACE=/data/workspace
USER 10001
WORKDIR /data
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=5m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz', timeout=5)"]
ENTRYPOINT ["sightrank"]
CMD ["serve", "--host", "0.0.0.0"]

FROM runtime AS gpu
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    SIGHTRANK_DEVICE=cuda
COPY --from=build-gpu /opt/sightrank /opt/sightrank

FROM runtime AS training
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-training /opt/sightrank /opt/sightrank
HEALTHCHECK NONE
CMD ["--help"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/sightrank /opt/sightrank
