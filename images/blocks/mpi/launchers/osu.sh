#!/bin/bash
# osu.sh [--mpich|--hpcx|--openmpi] NAME [ARGUMENT...]: runs an OSU benchmark on that MPI, or on each in the image.
# shellcheck source-path=SCRIPTDIR source=mpi.sh
source /opt/launchers/mpi.sh
benchmark OSU osu_bibw "imgbuild's variants mpich-pmix and hpcx have OSU, and --set osu=true adds it to any other." "$@"
