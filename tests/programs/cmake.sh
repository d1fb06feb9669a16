#!/bin/bash
# CMake and Ninja.
set -euo pipefail
for n in {1..6}; do echo "int f$n(void) { return $n; }" > "f$n.c"; done
echo 'int f3(void); int main(void) { return f3() != 3; }' > main.c
printf '%s\n' 'cmake_minimum_required(VERSION 3.20)' 'project(p C)' 'file(GLOB all *.c)' "add_executable(p \${all})" > CMakeLists.txt
cmake -G Ninja -B build >&2
ninja -C build -j8 >&2
build/p && echo built
