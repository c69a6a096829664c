# shellcheck shell=bash
# What the launchers share. Each MPI in the image has a directory in /opt/mpi.

fail() {
    printf '%s: %s\n' "${0##*/}" "$1" >&2
    exit "${2-1}"
}

# need MPI
need() {
    [[ -d /opt/mpi/$1/bin ]] || fail "this image has no $1; imgbuild's variant $1 has it"
}

# load MPI
load() {
    if [[ $1 == hpcx ]]; then
        # HPC-X's script reads the arguments, and changes the directory.
        local directory=$PWD
        set --
        # shellcheck source=/dev/null
        source /opt/hpcx/hpcx-init.sh && hpcx_load && cd "$directory" || exit
        set -- hpcx
    fi
    PATH=/opt/mpi/$1/bin:$PATH
}

has_pmi() { [[ -n ${PMI_FD-}${PMI_PORT-} ]]; }
has_pmix() { [[ -n ${PMIX_RANK-} ]]; }
slurm_tasks() { echo "${SLURM_STEP_NUM_TASKS:-1}"; }

# enroot's PMI hook gives one task's rank to all tasks of its node, and asks PMIx for shared memory that is not here.
undo_pmi_hook() {
    if [[ -n ${PMI_RANK-} && -n ${SLURM_PROCID-} && -z ${MPI_LOCALRANKID-} ]]; then PMI_RANK=$SLURM_PROCID; fi
    if [[ ${PMIX_MCA_gds-} == "${PMIX_GDS_MODULE:-unset}" ]]; then PMIX_MCA_gds='hash'; fi
    if [[ ${PMIX_MCA_psec-} == munge,native* ]]; then PMIX_MCA_psec=native; fi
}

# start MPI COMMAND...: replaces this process by the command, as one rank of whatever started it.
start() {
    local adapter=/opt/mpi/$1/bin/pmi-to-pmix flags=--mpi=pmix
    load "$1"
    undo_pmi_hook
    if [[ -x $adapter ]]; then
        # This MPI speaks PMI alone.
        has_pmi && exec "${@:2}"
        has_pmix && exec "$adapter" "${@:2}"
        flags='--mpi=pmix or --mpi=pmi2'
    fi
    if (($(slurm_tasks) > 1)) && ! has_pmix; then
        fail "each of the $(slurm_tasks) tasks would run alone, as rank 0 of 1. For $1, give srun $flags"
    fi
    exec "${@:2}"
}

# launch MPI COMMAND...
launch() {
    (($# > 1)) || fail "usage: ${0##*/} COMMAND..." 2
    need "$1"
    start "$@"
}

# program MPI NAME: prints the path of a benchmark. One that was built from source beats one that came bundled.
# HPC-X's build for CUDA, which needs a driver, comes last.
program() {
    local wanted=(-type f -executable -name "$2")
    {
        find -H "/opt/mpi/$1"/{benchmarks,bundled} "${wanted[@]}" ! -path '*-cuda/*'
        find -H "/opt/mpi/$1/bundled" "${wanted[@]}"
    } 2>/dev/null | head -n 1 | grep .
}

# run_benchmark MPI PROGRAM ARGUMENT...
run_benchmark() {
    local ranks=${PMI_SIZE:-${OMPI_COMM_WORLD_SIZE:-${SLURM_STEP_NUM_TASKS-}}}
    if [[ $ranks != 1 ]] && { [[ -n $ranks ]] || has_pmi || has_pmix; }; then start "$@"; fi
    # Nothing has started several ranks, and a benchmark needs two.
    load "$1"
    if [[ $1 != mpich ]]; then
        exec mpiexec --oversubscribe -n 2 "${@:2}"
    elif [[ -x /opt/mpi/mpich/bin/mpiexec ]]; then
        exec mpiexec -n 2 "${@:2}"
    fi
    fail "this MPICH has no mpiexec; start the benchmark with srun --mpi=pmix --ntasks=2"
}

# benchmark SUITE EXAMPLE WHERE-TO-GET-IT [--MPI]... NAME ARGUMENT...
benchmark() {
    local suite=$1 example=$2 advice=$3 chosen=() found=() mpi
    shift 3
    while [[ ${1-} =~ ^--(mpich|hpcx|openmpi)$ ]]; do
        need "${1#--}"
        chosen+=("${1#--}")
        shift
    done
    [[ ${1-} =~ ^[[:alnum:]][[:alnum:]_-]*$ ]] ||
        fail "usage: ${0##*/} [--mpich|--hpcx|--openmpi] $example [ARGUMENT...]" 2
    local name=${1/#IMB_/IMB-}
    shift
    for mpi in "${chosen[@]}"; do
        program "$mpi" "$name" >/dev/null || fail "this image has no $suite benchmark $name for $mpi. $advice"
    done
    ((${#chosen[@]})) || chosen=(mpich openmpi hpcx)
    for mpi in "${chosen[@]}"; do
        if program "$mpi" "$name" >/dev/null; then found+=("$mpi"); fi
    done
    ((${#found[@]})) || fail "this image has no $suite benchmark $name. $advice"
    ((${#found[@]} > 1)) || run_benchmark "${found[0]}" "$(program "${found[0]}" "$name")" "$@"
    for mpi in "${found[@]}"; do
        undo_pmi_hook
        ((${PMIX_RANK:-${PMI_RANK:-0}})) || echo "# $name on $mpi"
        (run_benchmark "$mpi" "$(program "$mpi" "$name")" "$@") || exit
    done
}
