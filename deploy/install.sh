#!/bin/sh
# Installs the hanzo-engine command from a release, after checking its SHA-256.
#   HANZO_ENGINE_RELEASE  the release's https URL, or a folder with its files
#   HANZO_ENGINE_BIN      where to put the command (default: ~/.local/bin)
#   HANZO_ENGINE_CUDA=1   fail unless this platform's build has CUDA, as that for Linux on x86-64 does
set -eu

fail() {
    printf 'install.sh: %s\n' "$1" >&2
    exit 1
}

fetch() {
    case $release in
        https://*) curl --proto '=https' -fsSL -o "$work/$1" "$release/$1" ;;
        *://*) fail "a release's URL must start with https://" ;;
        *) cp -- "$release/$1" "$work/$1" ;;
    esac || fail "cannot get $1 from $release"
}

sha256() {
    if command -v sha256sum >/dev/null; then sha256sum; else shasum -a 256; fi | cut -d ' ' -f 1
}

# All is in a function, so that a download which is cut short runs nothing.
main() {
    # A release's own copy of this script has its address here.
    own_release=''
    release=${HANZO_ENGINE_RELEASE:-$own_release}
    [ -n "$release" ] || fail "set HANZO_ENGINE_RELEASE to a release's URL or folder"
    case "$(uname -s) $(uname -m) ${HANZO_ENGINE_CUDA:-0}" in
        'Linux x86_64 0' | 'Linux x86_64 1') build=linux-x86_64 ;;
        'Linux aarch64 0') build=linux-aarch64 ;;
        'Darwin arm64 0') build=macos-aarch64 ;;
        *) fail "there is no such build for $(uname -s) on $(uname -m); build it with cargo" ;;
    esac
    archive=hanzo-engine-$build.tar.gz
    folder=${HANZO_ENGINE_BIN:-$HOME/.local/bin}

    # It is unpacked beside its place, so that an older one is replaced in one step.
    mkdir -p -- "$folder"
    work=$(mktemp -d "$folder/.hanzo-engine.XXXXXX")
    trap 'rm -rf -- "$work"' EXIT
    trap 'exit 1' HUP INT TERM
    fetch SHA256SUMS
    fetch "$archive"
    expected=$(tr -d '\r' <"$work/SHA256SUMS" | awk -v name="$archive" '$2 == name || $2 == "*" name { print $1 }')
    [ "$(sha256 <"$work/$archive")" = "$expected" ] || fail "$archive does not match its checksum, so nothing was installed"
    tar -xzf - -C "$work" hanzo-engine <"$work/$archive"
    version=$("$work/hanzo-engine" --version) || fail "it does not run on this system, so nothing was installed"
    mv -f -- "$work/hanzo-engine" "$folder/hanzo-engine"

    printf 'Installed %s in %s\n' "$version" "$folder"
    case ":$PATH:" in
        *":$folder:"*) ;;
        *) echo "Add that folder to your PATH." ;;
    esac
}

main
