#!/bin/bash
# A pilot: HTCondor's own daemons, which run payloads that compute, wait and fail.
set -euo pipefail
mkdir log spool execute
cat > config <<END
LOCAL_DIR = $PWD
RELEASE_DIR = /usr
LIBEXEC = /usr/libexec/condor
LOCK = $PWD/log
RUN = $PWD/log
LOCAL_CONFIG_DIR =
REQUIRE_LOCAL_CONFIG_FILE = false
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:0
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = false
USE_SHARED_PORT = false
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = *
ALLOW_NEGOTIATOR = *
ALLOW_ADMINISTRATOR = *
BASE_CGROUP =
BENCHMARKS_JOBLIST =
NUM_CPUS = 3
NEGOTIATOR_INTERVAL = 3
NEGOTIATOR_CYCLE_DELAY = 1
END
export CONDOR_CONFIG=$PWD/config
condor_master -f &
trap 'kill -QUIT $!; wait' EXIT
cat > payloads <<'END'
executable = /bin/sh
arguments = "-c '$(Item)'"
output = out$(ProcId)
log = events
queue from (
  seq 200000 | md5sum
  sleep 8; echo woke
  echo failing; exit 3
)
END
until condor_submit payloads >&2; do sleep 2; done
condor_wait -wait 300 events >&2
cat out?
