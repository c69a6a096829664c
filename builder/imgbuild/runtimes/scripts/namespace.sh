# shellcheck shell=bash
# imgbuild's own sandbox. launch_runtime has its command line, whose request names the image.
source ../../launch/scripts/launch.sh
source ../../launch/scripts/container.sh

runtime_exec() { exec "${launch_runtime[@]}" "$5,$1/start/passwd:/etc/passwd:ro" "${@:6}"; }
