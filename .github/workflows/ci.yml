name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: actions/cache@v6
        with:
          path: ~/.cache/huggingface
          key: weights-${{ hashFiles('conf/*/smoke.yaml') }}
      - name: Install LaTeX, so that the reports' tables are compiled
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends texlive-latex-recommended
      - run: make install
      - run: make lint
      - run: make test
      - run: make smoke
