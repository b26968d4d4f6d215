name: Release

# A tag builds the wheels and attaches them to its release. By hand, it only builds them.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: 1.95.0
          manylinux: "2_28"
          args: --release --out dist
      - name: Train with the wheel, outside the checkout
        working-directory: ${{ runner.temp }}
        run: |
          pip install "$GITHUB_WORKSPACE"/dist/*.whl
          anetrain train --model tiny --data sample --steps 2 --out run
          python -c 'import anetrain; print(anetrain.Model("run").generate("Once", max_tokens=8))'
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: dist/*.whl

  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
