#!/usr/bin/env bash
# Unpacks qemu and an arm64 Python with fxlower's serving requirements into a folder. It needs Debian, but not root.
set -euo pipefail
folder=$(realpath -m "$1")
python=$2

# unpack ARCHITECTURE PACKAGE...: the packages and all that they depend on.
unpack() {
    local architecture=$1 state=$folder/apt-$1
    shift
    mkdir -p "$state"/{lists,archives}/partial
    touch "$state/status"
    local apt=(
        apt-get -qq -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" -o Debug::NoLocking=1
        -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state" -o APT::Sandbox::User=root
        -o APT::Install-Recommends=0
    )
    "${apt[@]}" update
    "${apt[@]}" install --download-only --yes "$@"
    for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$folder/$architecture"; done
    rm -r "$state"
}

unpack arm64 python3 libstdc++6
unpack amd64 qemu-user-static

version=$(basename "$(readlink "$folder/arm64/usr/bin/python3")")
"$python" -m pip install --quiet --upgrade --target "$folder/site" --only-binary :all: --python-version "${version#python}" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --requirement requirements-serving.txt pytest
