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
        run: echo "names=$(nox --list --json | jq -c '[.[] | select(.name != "trinity") | .session]')" >> "$GITHUB_OUTPUT"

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
      - if: matrix.session != 'lint'
        run: nox -s trinity # the tests read what it saves
      - run: nox -s "$SESSION"
