# Runs the README's two commands on each system. `.ci/run` has the lints, and the tests that need more tools.
name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  readme:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable --no-self-update
      - name: Classify the digits
        run: |
          cargo run --release -- run examples/digits/classify.te \
            -i examples/digits/weights.safetensors examples/digits/test.npz examples/digits/pytorch_logits.npy | tee printed
          grep -qw 911 printed
      # The command above has taken MinGW's gcc, which is first on the path.
      - name: Classify the digits with clang
        if: runner.os == 'Windows'
        run: CC=clang target/release/tenweft run examples/digits/classify.te -i examples/digits/*.{safetensors,npz,npy} | grep -w 911
      - run: cargo test --workspace
