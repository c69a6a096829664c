# shellcheck shell=bash
# outside.sh PREFIX SOURCE: the last --setup line of `verify --site`. It times the host's own MPI, with no container.
[[ $1 != /* ]] || PATH=$1/bin:$PATH
[[ -z $(type -P mpicc mpiexec)${I_MPI_ROOT-}${CRAY_MPICH_DIR-} && ${LD_LIBRARY_PATH-} != *mpi* ]] || echo imgbuild-host-has-mpi
compiler=$(type -P mpicc || { [[ -n ${CRAY_MPICH_DIR-} ]] && type -P cc; }) && program=$(mktemp "$PWD/.pingpong.XXXXXX") || exit 0
trap 'rm -f "$program"' EXIT
compile() { printf %s "$2" | "$compiler" -std=gnu99 -O2 "-Wl,-rpath,${compiler%/bin/*}/lib" -x c -o "$program" - 2>/dev/null; }
# The wrapper may name a compiler that is not installed.
compile "$@" || MPICH_CC=cc OMPI_CC=cc compile "$@" || exit 0
case $(ldd "$program") in
    *libpals*) mpi='' ;;
    *libmpi.so.40* | *libpmix*) mpi=pmix ;;
    *) mpi=pmi2 ;;
esac
timeout 60 srun ${mpi:+--mpi=$mpi} --quiet "$program" --pingpong 2>&1 | sed -n 's/^pingpong/imgbuild-outside &/p'
