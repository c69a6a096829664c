# shellcheck shell=bash
# Runs the lines of --setup. This is no function, so that what they declare lasts.
source ./launch.sh

for imgbuild_line in "${launch_setup[@]}"; do
    eval "$imgbuild_line" || { echo "job: --setup failed: $imgbuild_line" >&2 && exit 1; }
done
set +eux +o pipefail
