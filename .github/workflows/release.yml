# Builds and tests what a release consists of. It publishes nothing.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        cuda: [13, 12]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/wheel ${{ matrix.cuda }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-cuda${{ matrix.cuda }}
          path: dist/cuda${{ matrix.cuda }}/*.whl

  source:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pipx run build --sdist
      - name: Install it outside the checkout, and run it
        working-directory: ${{ runner.temp }}
        run: |
          pip install "$GITHUB_WORKSPACE"/dist/*.tar.gz
          python -c "import jax_ops._cuda"
          python -m jax_ops
      - uses: actions/upload-artifact@v4
        with:
          name: source
          path: dist/*.tar.gz
