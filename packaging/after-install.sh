#!/bin/sh
# After an install or an upgrade. The drop-in belongs to no package, so that it can go with the binary that it names.
set -e
drop_in=/etc/condor/config.d/99-slotguard.conf
[ -e "$drop_in" ] || is_new=yes
mkdir -p /etc/condor/config.d
# A config that this version refuses leaves the old drop-in in place.
slotguard condor config --write "$drop_in" || true
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    if [ -n "${is_new:-}" ]; then
        systemctl enable slotguard.service
        systemctl restart slotguard.service || true
    else
        systemctl try-restart slotguard.service || true
        systemctl try-restart slotguard-pool.service || true
        # The startd starts its relay again, from the new binary.
        pkill -f '^SLOTGUARD[A-Z]* condor relay' || true
    fi
    # Unlike condor_reconfig, this needs no authorisation in the pool.
    if systemctl -q is-active condor.service; then
        systemctl reload condor.service || echo "slotguard: HTCondor has NOT read $drop_in; make it read its config again" >&2
    elif pgrep -x condor_master > /dev/null; then
        echo "slotguard: systemd does not run HTCondor, which has NOT read $drop_in; send SIGHUP to condor_master" >&2
    fi
fi
