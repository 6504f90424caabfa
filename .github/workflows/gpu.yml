name: gpu

# Only by hand, since it runs the chosen branch's code on a machine of your own.
on:
  workflow_dispatch:
    inputs:
      architectures:
        description: For the nvcc-built routing; "none" if the runner has no nvcc
        default: native

permissions:
  contents: read

jobs:
  check:
    runs-on: [self-hosted, linux]
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/setup-python@v6
        with: { python-version: "3.11" }
      - run: scripts/setup
        env:
          TRAINBOOST_CUDA_ARCHITECTURES: ${{ inputs.architectures != 'none' && inputs.architectures || '' }}
      - run: scripts/gpu-check --output gpu-check
      - if: always()
        uses: actions/upload-artifact@v4
        with: { name: gpu-check, path: gpu-check }
