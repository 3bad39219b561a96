# For a tag, builds the command and the Python package for each system, and attaches them to a draft of the release.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        # A binary needs a glibc no older than its builder's, so Linux's builders are old ones.
        system: [ubuntu-22.04, ubuntu-22.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup update stable --no-self-update
      - name: Build the command
        run: |
          name=tenweft-$GITHUB_REF_NAME-$(rustc --print host-tuple)
          cargo install --locked --path tenweft --features wgpu --no-track --root "$name"
          "$name/bin/tenweft" run examples/digits/classify.te -i examples/digits/*.{safetensors,npz,npy} | grep -w 911
          cp README.md LICENSE-* "$name"
          mkdir dist
          tar -czf "dist/$name.tar.gz" "$name"
      - name: Build the wheel
        run: |
          python -m pip install 'maturin>=1.9,<2' safetensors
          python -m maturin build --release --locked --out dist
          python -m pip install dist/*.whl
          python python/examples/digits.py examples/digits | grep -w 911
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}
          path: dist

  attach:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY" --title "tenweft $GITHUB_REF_NAME" --notes ""
        env:
          GH_TOKEN: ${{ github.token }}
