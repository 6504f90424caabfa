name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  HF_HUB_DISABLE_TELEMETRY: "1"

jobs:
  pinned:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/setup-python@v6
        with: { python-version: "3.11" }
      - run: .ci/run

  workflows:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - run: go run github.com/rhysd/actionlint/cmd/actionlint@v1.7.12

  changed:
    runs-on: ubuntu-24.04
    outputs:
      packages: ${{ steps.list.outputs.packages }}
    steps:
      - uses: actions/checkout@v5
        with: { fetch-depth: 0, persist-credentials: false }
      - id: list
        env:
          BASE: ${{ github.event.pull_request.base.sha || github.event.before }}
        run: |
          packages=$(python3 wheels/matrix.py tests "$BASE")
          echo "packages=$packages" >> "$GITHUB_OUTPUT"

  package:
    needs: changed
    if: needs.changed.outputs.packages != '[]'
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        package: ${{ fromJSON(needs.changed.outputs.packages) }}
        versions: [oldest, newest]
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/setup-python@v6
        with: { python-version: "3.11" }
      - env:
          PACKAGE: ${{ matrix.package }}
          VERSIONS: ${{ matrix.versions }}
        run: scripts/test-versions "$VERSIONS" "$PACKAGE"
