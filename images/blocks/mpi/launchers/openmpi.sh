#!/bin/bash
# openmpi.sh COMMAND...: runs the command with the image's openmpi.
# shellcheck source-path=SCRIPTDIR source=mpi.sh
source /opt/launchers/mpi.sh
launch openmpi "$@"
