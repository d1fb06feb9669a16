#!/bin/bash
# A copy, a copy by hard links, and a throttled copy.
set -euo pipefail
rsync -a /usr/include/linux/ first/
rsync -ac --link-dest ../first first/ second/
rsync --bwlimit 200 /usr/bin/bash .
cat second/*.h bash | md5sum
