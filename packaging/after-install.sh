#!/bin/sh
# After an install or an upgrade. The drop-in belongs to no package, so that it can go with the binary that it names.
set -e
drop_in=/etc/condor/config.d/99-slotguard.conf
[ -e "$drop_in" ] || is_new=yes
mkdir -p /etc/condor/config.d
# A config that this version refuses leaves the old drop-in in place.
if text=$(slotguard condor config); then
    printf '%s\n' "$text" > "$drop_in"
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    if [ -n "${is_new:-}" ]; then
        systemctl enable slotguard.service
        systemctl restart slotguard.service || true
    else
        systemctl try-restart slotguard.service || true
    fi
    condor_reconfig > /dev/null 2>&1 || true
fi
