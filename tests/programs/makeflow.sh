#!/bin/bash
# A Makeflow workflow, whose tasks a Work Queue worker runs as its payloads.
set -euo pipefail
for n in {1..6}; do printf 'part%s:\n\tseq %s 90000 | md5sum > part%s\n' "$n" "$n" "$n"; done > flow
makeflow -T wq -Z port --wait-for-files-upto 1 flow >&2 &
manager=$!
until [ -s port ]; do sleep 1; done
work_queue_worker --cores 2 --workdir "$PWD" --single-shot 127.0.0.1 "$(cat port)" >&2 &
wait $manager
cat part?
