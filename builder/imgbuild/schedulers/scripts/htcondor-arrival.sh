# shellcheck shell=bash
# Comes first in a job under HTCondor, whose first argument is the directory that it sends back.

# Without that directory, a job that fails early would be held instead.
mkdir -p -- "$1" || exit
# A job may start without PATH, and bash does not export its default.
export PATH _CONDOR_SCRATCH_DIR=${_CONDOR_SCRATCH_DIR:-$PWD}

# The runtime that HTCondor itself has found may be its own, in libexec. A user's own pool has its own configuration.
while IFS= read -r -d '' imgbuild_pair; do
    [[ $imgbuild_pair != CONDOR_CONFIG=* ]] || imgbuild_config=("$imgbuild_pair")
done 2>/dev/null <"/proc/$PPID/environ"
imgbuild_program=$(env "${imgbuild_config[@]}" PATH="${_CONDOR_BIN:-/usr/bin}:$PATH" condor_config_val SINGULARITY 2>/dev/null) &&
    PATH+=:${imgbuild_program%/*}
