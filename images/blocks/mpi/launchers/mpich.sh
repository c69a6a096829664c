#!/bin/bash
# mpich.sh COMMAND...: runs the command with the image's mpich.
# shellcheck source-path=SCRIPTDIR source=mpi.sh
source /opt/launchers/mpi.sh
launch mpich "$@"
