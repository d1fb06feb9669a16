#!/bin/bash
# Commits, a repack with threads, a clone and a search.
set -euo pipefail
export GIT_{AUTHOR,COMMITTER}_{NAME=ada,EMAIL=ada@localhost,DATE=2020-01-01T00:00Z}
git init -qb main first
cd first
cp -r /usr/include/linux .
for n in 1 2 3; do echo $n >> linux/fs.h; git add .; git commit -qm "$n"; done
git -c pack.threads=8 gc -q
git clone -q --no-local . ../second
git -C ../second status --short
git -C ../second grep -c ioctl | md5sum
git rev-parse HEAD
