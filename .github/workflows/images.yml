# Publishing a release builds the container images, and pushes them under the repository's name.
name: Images

on:
  release:
    types: [published]

permissions:
  contents: read
  packages: write

defaults:
  run:
    shell: bash

jobs:
  # Each image is built on its own kind of processor, since the compiler would take hours under emulation.
  build:
    strategy:
      matrix:
        include:
          - {name: amd64, runner: ubuntu-24.04, device: cpu}
          - {name: arm64, runner: ubuntu-24.04-arm, device: cpu}
          - {name: cuda, runner: ubuntu-24.04, device: cuda}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v6
      - uses: docker/login-action@v4
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Build, try and push the image
        env:
          NAME: ${{ matrix.name }}
          DEVICE: ${{ matrix.device }}
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$NAME
          docker build --file deploy/Dockerfile --build-arg "DEVICE=$DEVICE" --tag "$image" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker run --rm "$image" --version
          docker push "$image"

  tag:
    needs: build
    runs-on: ubuntu-24.04
    steps:
      - uses: docker/login-action@v4
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Join the CPU images, and move the tags that have no version
        env:
          IS_PRERELEASE: ${{ github.event.release.prerelease }}
        run: |
          repository=ghcr.io/${GITHUB_REPOSITORY,,}
          image=$repository:${GITHUB_REF_NAME#v}
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          if [[ $IS_PRERELEASE == false ]]; then
            docker buildx imagetools create --tag "$repository:latest" "$image"
            docker buildx imagetools create --tag "$repository:cuda" "$image-cuda"
          fi
