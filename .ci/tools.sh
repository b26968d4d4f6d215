# shellcheck shell=bash
# Installs what a stage of .ci/run needs, on Debian or Ubuntu. Whatever is present is reused.

TOOLS=$PWD/.tools

need_packages() {
  local package missing=() as_root=()
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# A Vulkan driver that runs on the CPU, and both MPIs.
need_system_libraries() {
  need_packages mesa-vulkan-drivers libvulkan1 libopenmpi-dev openmpi-bin mpich iproute2
}

need_python() {
  [[ -x $TOOLS/venv/bin/pip ]] || python3 -m venv "$TOOLS/venv"
  "$TOOLS/venv/bin/pip" install -q --no-compile -r .ci/requirements.txt
  PATH=$TOOLS/venv/bin:$PATH
}

# need_conda FOLDER PROGRAM PACKAGE...: PROGRAM shows whether FOLDER is already installed.
need_conda() {
  local folder=$TOOLS/$1 program=$2
  shift 2
  [[ -x $folder/bin/$program ]] || micromamba create -q -y -p "$folder" -c conda-forge "$@"
}

# Last on the path, so that the libraries' own programs hide nothing of the system's.
need_programs() {
  need_conda conda llama-cli 'llama.cpp=9222=cpu*' actionlint=1.7.12 shellcheck=0.11.0
  PATH=$PATH:$TOOLS/conda/bin
}

# Apart from llama.cpp, since each brings its own libggml.
need_ollama() {
  need_conda ollama ollama 'ollama=0.24.0=cpu*'
  PATH=$PATH:$TOOLS/ollama/bin
}

# The oldest Rust that we support, with the standard libraries of both Arm targets.
need_cross_rust() {
  need_conda cross cargo rust=1.94.0 \
    rust-std-aarch64-apple-darwin=1.94.0 rust-std-aarch64-unknown-linux-gnu=1.94.0
  PATH=$TOOLS/cross/bin:$PATH
  export CARGO_TARGET_DIR=$PWD/target/cross
}
