#!/bin/bash
# An archive through a parallel gzip, and back.
set -euo pipefail
tar -C /usr/include -c linux x86_64-linux-gnu/bits | pigz -9 -p16 > headers.tgz
tar -xI pigz -f headers.tgz
cat linux/*.h | md5sum
