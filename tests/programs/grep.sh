#!/bin/bash
# A search, file by file, in which nearly every process fails.
set -euo pipefail
for file in /usr/include/linux/[a-h]*.h; do
    if grep -q FS_IOC_FIEMAP "$file"; then echo "$file"; fi
done
