# shellcheck shell=bash
# Runs the lines of --setup. This is no function, so that what they declare lasts.
source ./launch.sh

for imgbuild_line in "${launch_setup[@]}"; do
    eval "$imgbuild_line" || { echo "job: --setup failed: $imgbuild_line" >&2 && exit 1; }
done
set +aeux +o pipefail

# A variable of the user's that has the name of one of this script's would reach the command with our value. So those
# in lower case leave the environment here, and start.sh sets them again.
for imgbuild_name in $(compgen -e); do
    [[ $imgbuild_name =~ ^[[:lower:]][[:lower:]_]*$ && $imgbuild_name != *_proxy ]] || continue
    launch_lower_case+=("$imgbuild_name=${!imgbuild_name}")
    unset -v "$imgbuild_name"
done
