# One image for CPU and CUDA: PyTorch's Linux wheels bring the CUDA libraries with them.
FROM python:3.11-slim-bookworm AS build
RUN pip install --no-cache-dir uv==0.13.15
ENV UV_PROJECT_ENVIRONMENT=/opt/cmbrl UV_NO_CACHE=1
WORKDIR /source
COPY pyproject.toml uv.lock ./
RUN uv sync --locked --no-dev --extra postgres --no-install-project
COPY README.md LICENSE ./
COPY cmbrl cmbrl
COPY flows flows
RUN uv sync --locked --no-dev --extra postgres --no-editable

FROM python:3.11-slim-bookworm
RUN useradd --create-home --uid 1000 cmbrl && install -d -o cmbrl -g cmbrl /work /artifacts
COPY --from=build /opt/cmbrl /opt/cmbrl
# On a GPU, PyTorch would send some operations to Triton, which needs a C compiler.
ENV PATH=/opt/cmbrl/bin:$PATH TORCH_DISABLE_NATIVE_JIT=1
USER 1000
WORKDIR /work
CMD ["cmbrl", "--help"]
