# shellcheck shell=bash
# Comes first in a job under HTCondor, whose first argument is the directory that it sends back.

# Without that directory, a job that fails early would be held instead.
mkdir -p -- "$1" || exit
# A job may start without PATH, and bash does not export its default.
export PATH _CONDOR_SCRATCH_DIR=${_CONDOR_SCRATCH_DIR:-$PWD}
