# shellcheck shell=sh
# Keeps a container running, and says as which process. probe.sh recognises that by the 86399.
echo "imgbuild-holds $$" && exec sleep 86399
