channels:
- conda-forge
dependencies:
- python=3.11.7
- pip<=23.2.1
- pip:
  - mlflow-skinny==3.19.0
  - filelock==4.7.0
  - jinja2==3.1.6
  - msgspec==0.23.0
  - numpy==2.4.6
  - pandas==3.1.2
  - pyarrow==27.0.0
  - safetensors==0.8.0
  - torch==2.13.0
  - tzdata==2026.6
name: mlflow-env
