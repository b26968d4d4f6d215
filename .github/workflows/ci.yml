name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The `checks` and `wheel` stages are left out: they need other people's models and data beside the checkout.
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        stages:
          - format lint fuzz
          - test system examples install
          - double macos_lint macos_link neon
    steps:
      - uses: actions/checkout@v4
        with:
          # `cargo install --git` cannot fetch from a shallow clone.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95.0 --profile default && rustup default 1.95.0
      - run: .ci/run ${{ matrix.stages }}

  # A hosted Mac is a virtual machine with no Neural Engine. It still tests the link against
  # Apple's SDK, Accelerate, NEON, and which private classes and selectors exist.
  macos:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95.0 --profile minimal && rustup default 1.95.0
      - run: cargo test --workspace --release
      - run: scripts/archive.sh
      - run: target/release/anetrain doctor
      - uses: actions/upload-artifact@v4
        with:
          name: anetrain-macos
          path: target/anetrain-*.tar.gz
