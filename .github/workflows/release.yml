# A tag such as v1.2.3 makes a draft release, with the binaries, the wheels, their checksums and the installers.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        include:
          - {name: linux-x86_64, runner: ubuntu-22.04, features: ""}
          - {name: linux-x86_64-cuda, runner: ubuntu-22.04, features: nccl}
          - {name: linux-aarch64, runner: ubuntu-22.04-arm, features: ""}
          - {name: macos-aarch64, runner: macos-14, features: metal}
          - {name: windows-x86_64, runner: windows-2022, features: ""}
    runs-on: ${{ matrix.runner }}
    env:
      NAME: ${{ matrix.name }}
      FEATURES: ${{ matrix.features }}
      CUDARC_CUDA_VERSION: "13000"
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal && pip install maturin wheel
      - name: Build the command
        run: |
          cargo build --release --locked --package hanzo-engine-server --features "$FEATURES"
          mkdir dist
          if [[ $NAME == windows-* ]]; then
            7z a "dist/hanzo-engine-$NAME.zip" ./target/release/hanzo-engine.exe
          else
            tar -czf "dist/hanzo-engine-$NAME.tar.gz" -C target/release hanzo-engine
          fi
      - name: Build the wheel
        run: |
          maturin build --release --features "$FEATURES" --out dist
          # It would otherwise have the name of the wheel for CPUs.
          if [[ $NAME == *-cuda ]]; then python -m wheel tags --remove --build 0cuda dist/*.whl; fi
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-22.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          address=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME
          for script in install.sh install.ps1; do
            sed "s|own_release=''|own_release='$address'|" "deploy/$script" >"dist/$script"
          done
          (cd dist && sha256sum -- *) >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes dist/* SHA256SUMS
