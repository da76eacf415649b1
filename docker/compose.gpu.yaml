# Laid over compose.yaml: the workers share one GPU, and each runs one cell on it at a time.
services:
  worker:
    environment:
      DASK_DISTRIBUTED__WORKER__RESOURCES__GPU: "1"
      DASK_DISTRIBUTED__WORKER__DAEMON: "False" # Fine-tuning starts processes that load images,
    shm_size: 1gb # and they pass them through shared memory.
    deploy:
      replicas: ${CMBRL_CELLS_PER_GPU:-1}
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
