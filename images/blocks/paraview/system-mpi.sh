#!/bin/bash
# system-mpi.sh PROGRAM [ARGUMENT...]: runs one of Kitware's programs on the image's MPICH.
# Kitware's launcher takes --system-mpi once, and would pass a second on to a program that does not know it.
words=()
for word in "${@:2}"; do [[ $word == --system-mpi ]] || words+=("$word"); done
exec "/opt/paraview/bin/$1" --system-mpi "${words[@]}"
