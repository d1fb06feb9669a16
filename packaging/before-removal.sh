#!/bin/sh
# dpkg says "remove", and rpm says how many versions will be left.
set -e
case $1 in
    remove | 0) ;;
    *) exit 0 ;;
esac
rm -f /etc/condor/config.d/99-slotguard.conf
if [ -d /run/systemd/system ]; then
    condor_reconfig > /dev/null 2>&1 || true
    systemctl disable --now slotguard.service
    slotguard release || echo "slotguard: running jobs may keep their limits until they end" >&2
fi
