# Laid over compose.yaml: one worker, which has a GPU and runs one cell on it at a time.
services:
  worker:
    environment:
      DASK_DISTRIBUTED__WORKER__RESOURCES__GPU: "1"
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
