#!/bin/sh
# dpkg says "remove", and rpm says how many versions will be left.
set -e
case $1 in
    remove | 0) ;;
    *) exit 0 ;;
esac
rm -f /etc/condor/config.d/99-slotguard.conf
if [ -d /run/systemd/system ]; then
    stale='HTCondor still has the drop-in that was removed, and may start no job'
    # Unlike condor_reconfig, this needs no authorisation in the pool.
    if systemctl -q is-active condor.service; then
        systemctl reload condor.service || echo "slotguard: $stale; make it read its config again" >&2
    elif pgrep -x condor_master > /dev/null; then
        echo "slotguard: $stale; send SIGHUP to condor_master" >&2
    fi
    systemctl disable --now slotguard.service slotguard-pool.service
    # It would write that the agent has stopped.
    systemctl stop slotguard-comment.service 2> /dev/null || true
    slotguard slurm comment --remove || echo "slotguard: the node's Comment in Slurm still names slotguard" >&2
    slotguard release || echo "slotguard: running jobs may keep their limits until they end" >&2
fi
