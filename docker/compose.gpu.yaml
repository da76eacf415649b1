# Laid over compose.yaml: the command and the workers share one GPU, and each worker runs one cell
# on it at a time.
x-gpu: &gpu
  reservations:
    devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

services:
  worker:
    # Dask would lower-case the resource's name if it came from an environment variable.
    command: [dask, worker, "tcp://scheduler:8786", --nthreads=1, --memory-limit=0, --no-dashboard, "--dashboard-address=127.0.0.1:8788", --resources=GPU=1]
    environment:
      DASK_DISTRIBUTED__WORKER__DAEMON: "False" # Fine-tuning starts processes that load images,
    shm_size: 1gb # and they pass them through shared memory.
    deploy:
      replicas: ${CMBRL_CELLS_PER_GPU:-1}
      resources: *gpu

  cmbrl:
    shm_size: 1gb
    deploy:
      resources: *gpu
