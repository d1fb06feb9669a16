#!/bin/bash
# A consumer that waits, with no time limit, for its producer's file.
set -euo pipefail
mkdir inbox
(sleep 10; echo result > inbox/out) &
inotifywait -qq -e close_write inbox
cat inbox/out
