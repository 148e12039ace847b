name: matrix

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  sessions:
    runs-on: ubuntu-latest
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "nox[uv]"
      - id: list
        run: echo "names=$(nox --list --json -s lint docs quick tests slow engines | jq -c '[.[].session]')" >> "$GITHUB_OUTPUT"

  nox:
    needs: sessions
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.sessions.outputs.names) }}
    env:
      UV_TORCH_BACKEND: cpu # the CUDA build is gigabytes larger
      SESSION: ${{ matrix.session }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "nox[uv]"
      - if: matrix.session != 'lint' && matrix.session != 'docs'
        run: nox -s trinity # the tests read what it saves
      - run: nox -s "$SESSION"
      - uses: actions/upload-artifact@v4
        with:
          name: branches-${{ strategy.job-index }}
          path: .cache/branches/*/*.hits
          include-hidden-files: true
          if-no-files-found: ignore

  coverage:
    needs: nox
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "nox[uv]"
      - uses: actions/download-artifact@v4
        with:
          pattern: branches-*
          merge-multiple: true
          path: .cache/branches
      - run: nox -s coverage -- --require-all
