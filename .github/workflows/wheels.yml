name: wheels

on:
  pull_request:
    paths: ["wheels/**", "kit/native/**", "kit/csrc/**", "plugins/*/csrc/**", "**/pyproject.toml"]
  workflow_dispatch:
  workflow_call:
    inputs:
      tag:
        description: The release to build. Without one, every package is built.
        type: string

permissions:
  contents: read

jobs:
  matrix:
    runs-on: ubuntu-24.04
    outputs:
      builds: ${{ steps.list.outputs.builds }}
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - id: list
        env:
          TAG: ${{ inputs.tag }}
        run: |
          builds=$(python3 wheels/matrix.py wheels "$TAG")
          echo "builds=$builds" >> "$GITHUB_OUTPUT"

  build:
    needs: matrix
    strategy:
      matrix:
        include: ${{ fromJSON(needs.matrix.outputs.builds) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/setup-python@v6
        with: { python-version: "3.11" }
      - env:
          PACKAGE: ${{ matrix.package }}
          VARIANT: ${{ matrix.variant }}
        run: scripts/build-wheels "$PACKAGE" --variant "$VARIANT" --portable
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.package }}-${{ matrix.variant }}-${{ matrix.runner }}
          path: dist
          if-no-files-found: error
