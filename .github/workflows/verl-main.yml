name: verl-main

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
    inputs:
      ref:
        description: The branch, tag or commit of verl
        default: main

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      UV_TORCH_BACKEND: cpu # the CUDA build is gigabytes larger
      VERL_CHECKOUT: ${{ github.workspace }}/verl-main
    steps:
      - uses: actions/checkout@v4
        with:
          path: project
      - uses: actions/checkout@v4
        with:
          repository: verl-project/verl
          ref: ${{ inputs.ref || 'main' }}
          path: verl-main
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "nox[uv]"
      - run: nox -s verl_main
        working-directory: project
