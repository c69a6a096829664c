# shellcheck shell=sh
# Apptainer applies the user's --env right after a file of this name, and ignores it if there is none.

# --nv and --rocm put the host's libraries here.
export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/.singularity.d/libs"
