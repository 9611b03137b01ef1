#!/usr/bin/env bash
# usage: tests/nes/build.sh ROM
# Compiles the test cartridge with cc65.
set -euo pipefail
here=$(dirname "$0")
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
cc65 -t none -Oirs -Cl -o "$scratch/runner.s" "$here/runner.c"
ca65 -o "$scratch/runner.o" "$scratch/runner.s"
ca65 -o "$scratch/start.o" "$here/start.s"
ld65 -C "$here/cartridge.cfg" -o "$1" "$scratch/start.o" "$scratch/runner.o" none.lib
