# Prefect, MLflow, PostgreSQL and a Dask cluster. docs/sweeps.md says how to use it.
name: cmbrl

x-image: &image
  image: cmbrl:local
  pull_policy: never
  init: true
  restart: unless-stopped

x-password: &password ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD to a password of your own}

x-quiet: &quiet
  DO_NOT_TRACK: "1"
  MLFLOW_DISABLE_TELEMETRY: "true"
  MLFLOW_MODEL_CATALOG_URI: ""
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"
  PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"

x-health: &health { interval: 10s, timeout: 10s, retries: 5, start_period: 120s }

x-client: &client
  <<: *image
  environment:
    <<: *quiet
    PREFECT_API_URL: http://prefect:4200/api
    MLFLOW_TRACKING_URI: http://mlflow:5000
    CMBRL_MLFLOW_UI: http://127.0.0.1:5000
    # Dask's own threshold makes training much slower.
    MALLOC_TRIM_THRESHOLD_: "268435456"
    MALLOC_MMAP_THRESHOLD_: "33554432"
    CMBRL_CACHE: /work/cache
    HF_HOME: /work/backbones
  volumes:
    - work:/work
    - ${CMBRL_DATA:-../data}:/data:ro
  depends_on:
    prefect: { condition: service_healthy }
    mlflow: { condition: service_healthy }
    scheduler: { condition: service_healthy }

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: cmbrl
      POSTGRES_PASSWORD: *password
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=cmbrl]

  prefect:
    <<: *image
    # One service builds the image for all. Parallel builds of one tag are refused.
    build: { context: .., dockerfile: docker/Dockerfile }
    command: [prefect, server, start, --host=0.0.0.0, --port=4200]
    environment:
      <<: *quiet
      PGPASSWORD: *password
      PREFECT_API_DATABASE_CONNECTION_URL: postgresql+asyncpg://cmbrl@postgres:5432/prefect
      PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE: "100"
      PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL: "1"
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /work/prefect-ui
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200,http://localhost:4200
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: { condition: service_healthy }
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/ready')"]

  mlflow:
    <<: *image
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --port=5000
      - --workers=1
      - --backend-store-uri=postgresql+psycopg2://cmbrl@postgres:5432/mlflow
      - --artifacts-destination=/artifacts
      # Without its service name here, the server answers other containers with 403.
      - --allowed-hosts=mlflow:5000,127.0.0.1:5000,localhost:5000
    environment:
      <<: *quiet
      PGPASSWORD: *password
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    volumes: ["artifacts:/artifacts"]
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: { condition: service_healthy }
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]

  # Whoever reaches Dask can run code on it, so its port is not published.
  scheduler:
    <<: *image
    command: [dask, scheduler, --host=0.0.0.0, --port=8786, --no-dashboard, "--dashboard-address=127.0.0.1:8787"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8787/health')"]

  worker:
    <<: *client
    command: [dask, worker, "tcp://scheduler:8786", --nthreads=1, --memory-limit=0, --no-dashboard, "--dashboard-address=127.0.0.1:8788"]
    deploy: { replicas: 2 }
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8788/health')"]

  cmbrl:
    <<: *client
    entrypoint: [cmbrl]
    restart: "no"
    profiles: [client]

volumes:
  postgres:
  artifacts:
  work:
