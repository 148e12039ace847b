# Builds the wheel and the sdist of a tag, and keeps them as an artifact of the run. It publishes nothing.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      UV_TORCH_BACKEND: cpu # the CUDA build is gigabytes larger
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the install from a git URL clones this checkout
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "nox[uv]"
      - run: nox -s release
      - name: The tag names the version that was built
        run: ls "dist/verl_compat-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error
