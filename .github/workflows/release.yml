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
          # The containers have glibc 2.28, so what is built in them runs on that and on any later one.
          - name: linux-x86_64
            runner: ubuntu-24.04
            container: quay.io/pypa/manylinux_2_28_x86_64
            features: nccl,wgpu
          - name: linux-aarch64
            runner: ubuntu-24.04-arm
            container: quay.io/pypa/manylinux_2_28_aarch64
            features: wgpu
          - name: macos-aarch64
            runner: macos-26
            features: metal
          - name: windows-x86_64
            runner: windows-2025
            features: cuda,wgpu
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container || '' }}
    env:
      NAME: ${{ matrix.name }}
      FEATURES: ${{ matrix.features }}
      # CUDA's libraries are loaded at run time, so the build needs no toolkit, and it runs without them.
      CUDARC_CUDA_VERSION: "13000"
      # The command would otherwise need the Visual C++ Redistributable.
      CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS: -C target-feature=+crt-static
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v6
      - if: ${{ !matrix.container }}
        uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - if: matrix.container
        name: Install rustup, and choose one of the container's Pythons
        run: |
          curl --proto '=https' -fsSL https://sh.rustup.rs | sh -s -- -y --default-toolchain none
          printf '%s\n' "$HOME/.cargo/bin" /opt/python/cp312-cp312/bin >>"$GITHUB_PATH"
      - name: Install Rust and maturin
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
          python -m pip install 'maturin>=1.9.4,<2'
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
          if [[ $NAME == linux-* ]]; then policy=(--compatibility manylinux_2_28); fi
          maturin build --release --features "$FEATURES" "${policy[@]}" --out dist
      - name: Run both on a real model
        run: |
          python -m pip install dist/*.whl
          arguments=(complete HuggingFaceTB/SmolLM2-135M-Instruct -p 'one, two, three,' --max-tokens 4 --temperature 0)
          test "$(target/release/hanzo-engine --version)" = "hanzo-engine ${GITHUB_REF_NAME#v}"
          test "$(target/release/hanzo-engine "${arguments[@]}")" = ' four, five,'
          test "$(python -m hanzo_engine "${arguments[@]}")" = ' four, five,'
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.name }}
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v8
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
