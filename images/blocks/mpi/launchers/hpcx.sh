#!/bin/bash
# hpcx.sh COMMAND...: runs the command with the image's hpcx.
# shellcheck source-path=SCRIPTDIR source=mpi.sh
source /opt/launchers/mpi.sh
launch hpcx "$@"
