# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
x-gpu: &gpu
  resources:
    reservations:
      devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

services:
  demo:
    deploy: *gpu
  sightrank:
    build: { target: gpu }
    deploy: *gpu
