# shellcheck shell=sh disable=SC2016
# Runs a command after a login shell's start-up files.
exec "$(command -v bash || echo /bin/sh)" -l -c 'exec "$@"' login "$@"
