#!/usr/bin/env bash
# Builds anetrain for this machine and packs it with its manual and shell completions.
# Usage: scripts/archive.sh [FOLDER]. Prints the archive's path; the default folder is target.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "${1:-$root/target}"
out=$(cd "${1:-$root/target}" && pwd)
cd "$root"

cargo build --locked --release -p anetrain --target-dir target
binary=target/release/anetrain
name=$("$binary" --version | tr ' ' -)-$(rustc --print host-tuple)

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$stage/$name/completions"
cp -R "$binary" CHANGELOG.md LICENSE README.md docs "$stage/$name"
"$binary" completions bash >"$stage/$name/completions/anetrain.bash"
"$binary" completions fish >"$stage/$name/completions/anetrain.fish"
"$binary" completions zsh >"$stage/$name/completions/_anetrain"
tar -czf "$out/$name.tar.gz" -C "$stage" "$name"
echo "$out/$name.tar.gz"
