# shellcheck shell=bash
# Shared by the set-up and guest scripts.

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi
}

# shellcheck disable=SC2034 # The scripts that source this use it.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/slotguard
