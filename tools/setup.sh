# shellcheck shell=bash
# Sourced by ./run, ./test and .ci/run. It installs only what is missing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PATH=$PATH:/usr/local/cuda/bin
missing=()
export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja} # for a new build; make would leave cores idle between libraries

fail() {
  echo "qhost: $*" >&2
  exit 1
}

# need PACKAGE COMMAND...: asks for the Debian package unless the command succeeds.
need() {
  "${@:2}" >/dev/null 2>&1 || missing+=("$1")
}

install_missing() {
  ((${#missing[@]} > 0)) || return 0
  command -v apt-get >/dev/null || fail "install what Debian calls ${missing[*]}, then try again"
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q)
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "as root, run: apt-get install ${missing[*]}"
    apt=(sudo "${apt[@]}")
  fi
  echo "qhost: installing ${missing[*]}"
  "${apt[@]}" update || true # one broken source needn't stop the others
  "${apt[@]}" install -y --no-install-recommends --no-remove "${missing[@]}"
  missing=()
}

need_libraries() {
  need build-essential hash cc c++ make
  need cmake hash cmake
  need ninja-build hash ninja
  need pkg-config hash pkg-config
  need ca-certificates test -d /etc/ssl/certs
  need libluajit-5.1-dev pkg-config luajit
  need libcjson-dev pkg-config libcjson
  need libcurl4-openssl-dev pkg-config libcurl
  need libmicrohttpd-dev pkg-config libmicrohttpd
  need libssl-dev pkg-config libcrypto
  need libpcre2-dev pkg-config libpcre2-8
  need libedit-dev pkg-config libedit
  need libutf8proc-dev pkg-config libutf8proc
  need zlib1g-dev pkg-config zlib
  need libgif-dev test -f /usr/include/gif_lib.h
  need retroarch-dev test -f /usr/include/libretro-common/libretro.h
}

# build TARGET
build() {
  need_libraries
  install_missing

  local options=(--log-level=NOTICE)
  if [[ $(nvcc --version 2>/dev/null) =~ release\ ([0-9]+) ]] && ((BASH_REMATCH[1] < 12)); then
    echo "qhost: building for the CPU alone, since the CUDA code needs version 12 of the toolkit or later"
    options+=(-DQHOST_CUDA=OFF)
  fi
  # A new build is for this machine's card alone, which spares compiling for the others.
  if [[ -n ${QHOST_CUDA_TARGETS-} || ! -f $root/build/CMakeCache.txt ]]; then
    options+=(--no-warn-unused-cli "-DQHOST_CUDA_TARGETS=${QHOST_CUDA_TARGETS:-native}")
  fi
  cmake -S "$root" -B "$root/build" "${options[@]}"
  cmake --build "$root/build" --target "$1" --parallel "${JOBS:-$(nproc)}"
}

# build_sanitized TARGET: into build-sanitized, for the CPU alone, with ASan, UBSan and the fuzzer.
build_sanitized() {
  need_libraries
  need clang hash clang
  need llvm hash llvm-symbolizer
  need libclang-rt-dev compgen -G "$(clang --print-runtime-dir 2>/dev/null)/libclang_rt.fuzzer*"
  need libomp-dev clang -fopenmp -fsyntax-only -xc -include omp.h /dev/null
  install_missing
  cmake -S "$root" -B "$root/build-sanitized" --log-level=NOTICE -DCMAKE_C_COMPILER=clang -DQHOST_CUDA=OFF \
    -DQHOST_SANITIZE=ON
  cmake --build "$root/build-sanitized" --target "$1" --parallel "${JOBS:-$(nproc)}"
}

# install_python_packages REQUIREMENTS: into .venv.
install_python_packages() {
  if [[ ! -x $root/.venv/bin/pip ]]; then
    need python3-venv python3 -c "import ensurepip"
    install_missing
    python3 -m venv "$root/.venv"
  fi
  "$root/.venv/bin/pip" install --quiet --disable-pip-version-check --requirement "$1"
}
