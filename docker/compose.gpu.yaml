# Laid over compose.yaml: the workers share one GPU, and each runs one cell on it at a time.
services:
  worker:
    environment:
      DASK_DISTRIBUTED__WORKER__RESOURCES__GPU: "1"
    deploy:
      replicas: ${CMBRL_CELLS_PER_GPU:-1}
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
