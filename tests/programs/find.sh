#!/bin/bash
# A search that lives in system calls and writes nothing.
set -euo pipefail
for _ in 1 2 3; do find /usr -xdev -newer /proc/self -size +1G; done | wc -l
