# shellcheck shell=sh
# In place of an image's /etc/rc: runs the command, and not the entrypoint.
exec "$@"
