#!/bin/bash
# imb.sh [--mpich|--hpcx|--openmpi] NAME [ARGUMENT...]: runs an Intel MPI benchmark on that MPI, or on each in the image.
# shellcheck source-path=SCRIPTDIR source=mpi.sh
source /opt/launchers/mpi.sh
benchmark IMB IMB-MPI1 "imgbuild's variants mpich, mpich-pmix and hpcx have IMB-MPI1." "$@"
