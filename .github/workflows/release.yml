name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    # A wheel needs a glibc as new as the one that it was built on, so take the oldest runner.
    runs-on: ubuntu-22.04
    timeout-minutes: 60
    strategy:
      matrix:
        python: ["3.11", "3.12"]  # the second wheel serves every later Python
    env:
      CXX: g++-12
      CUDAHOSTCXX: g++-12
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make wheel
      - uses: actions/upload-artifact@v4
        with:
          name: jaxlstm-python-${{ matrix.python }}
          path: dist
