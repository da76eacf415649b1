channels:
- conda-forge
dependencies:
- python=3.11.7
- pip
- pip:
  - catboost==1.2.10
  - fsspec==2026.9.0
  - mlflow==3.18.2
  - numpy==2.4.6
  - pandas==3.1.2
  - pillow==13.0.0
  - platformdirs==4.16.0
  - pyarrow==26.0.1
  - safetensors==0.8.0
  - scikit-learn==1.9.1
  - scipy==1.17.1
  - threadpoolctl==3.8.0
  - torch==2.14.1
  - tqdm==4.70.2
name: mlflow-env
