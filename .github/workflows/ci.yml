name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

env:
  # The guests boot Debian's kernels, and the runners' apt has Ubuntu's.
  MOUNTWARDEN_DEBIAN_MIRROR: http://deb.debian.org/debian

jobs:
  xtask:
    name: cargo xtask ${{ matrix.task }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        task: [test, vm, dist, dist --arch arm64]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.95.0 --profile minimal --component clippy,rustfmt,rust-src && rustup default 1.95.0
      - run: cargo xtask ${{ matrix.task }}
      - if: startsWith(matrix.task, 'dist')
        uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.task }}
          path: target/dist
