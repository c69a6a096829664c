# shellcheck shell=bash
# Finding the site's MPI on the host: its library, its plugins, and all that these load.
source ./launch.sh
source ./host.sh

is_system_library() { is_below "$1" /lib /lib64 /usr/lib /usr/lib64 /usr/local/lib /usr/local/lib64; }

# Prints the directories in which --host-mpi auto looks, first those that a module sets.
loaded_prefixes() {
    local program
    for program in $(type -P mpicc mpiexec mpirun); do is_below "$program" /usr/bin /bin || echo "${program%/bin/*}"; done
    tr : '\n' <<<"${LD_LIBRARY_PATH-}:${I_MPI_ROOT-}:${CRAY_MPICH_DIR-}:${MPI_HOME-}:${MPI_ROOT-}:${MPI_DIR-}" | grep ^/
    ! type -P mpicc mpiexec >/dev/null || echo /usr
}

# mpi_library PREFIX: prints the path of the MPI's main library, if there is one. The image's own family comes first.
mpi_library() {
    local sonames=(libmpi.so.12 libmpich.so.12 libmpi.so.40) name path
    [[ ${launch_libraries[*]} != *.so.40* ]] || sonames=(libmpi.so.40 "${sonames[@]}")
    for name in "${sonames[@]}"; do
        for path in "$1"/{lib-abi-mpich,lib,lib64,lib/release,lib/*-linux-gnu,.}/"$name"; do
            [[ ! -e $path && ! -L $path ]] || { echo "${path/\/.\///}" && return; }
        done
    done
    return 1
}

# Prints the main library of the MPI that --host-mpi names.
find_host_mpi() {
    local prefix library=''
    if [[ $launch_host_mpi != auto ]]; then
        library=$(mpi_library "$launch_host_mpi") ||
            { say "--host-mpi: $launch_host_mpi on $HOSTNAME has neither lib/libmpi.so.12 nor lib/libmpi.so.40" && return 1; }
    else
        while [[ -z $library ]] && read -r prefix; do library=$(mpi_library "$prefix"); done < <(loaded_prefixes)
        [[ -n $library ]] ||
            { say "--host-mpi auto: no MPI is loaded on $HOSTNAME. Load its module with --setup, or name its prefix" && return 1; }
    fi
    [[ -e $library ]] || { say "--host-mpi: $library is a link to $(readlink "$library"), which does not exist" && return 1; }
    echo "$library"
}

# plugins_of NAME DIRECTORY: prints what a library loads while it runs.
plugins_of() {
    local found=() directory
    case $1 in
        libmpi.so.12) found=("$2"/{.,../libfabric/lib,../../libfabric/lib,../opt/mpi/libfabric/lib}/libfabric.so.1 "${I_MPI_PMI_LIBRARY-}") ;;
        libopen-pal.so.*) found=("$2"/openmpi/*.so "$2"/openmpi{,/lib/openmpi}[0-9]/*.so) ;;
        libpmix.so.*) found=("$2"/pmix/*.so) ;;
        libucs.so.*) found=("$2"/ucx/libuc[mst]_*.so.0) ;;
        libucc.so.*) found=("$2"/ucc/*.so) ;;
        libibverbs.so.*) found=("$2"/libibverbs/*.so) ;;
        libfabric.so.*)
            while read -r directory; do found+=("$directory"/lib*-fi.so); done < <(tr : '\n' <<<"${FI_PROVIDER_PATH:-$2:$2/libfabric:$2/prov}")
            ;;
    esac
    realpath -eq -- "${found[@]}" 2>/dev/null
}

# trace_host_mpi LIBRARY...: asks the host's loader, and prints these lines, with real paths:
#
#   needed NAME PATH   a library that one of those loads, or a plugin does
#   plugin NAME PATH   only if it can be loaded here
#
# It fails if one of the given libraries cannot.
trace_host_mpi() {
    local pending=("$@") given=$# i=0 file said name path
    local -A seen
    for (( ; i < ${#pending[@]}; i++)); do
        file=${pending[i]}
        if ! said=$(LC_ALL=C LD_PRELOAD='' LD_LIBRARY_PATH=${1%/*}${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} ldd "$file" 2>&1) || [[ $said == *'not found'* ]]; then
            ((i >= given)) && continue
            said=$(grep -m 1 'not found' <<<"$said" || echo "$said")
            say "--host-mpi: $file does not load on $HOSTNAME itself: ${said//$'\t'/}. Load its module with --setup"
            return 1
        fi
        ((i < given)) || echo "plugin ${file##*/} $file"
        [[ $i != 0 && $file != */libfabric.so* ]] || said+=$'\n'"${file##*/} => $file (itself)"
        while read -r name _ path; do
            name=${name/#libfabric.so.1.*/libfabric.so.1}
            [[ $path == /* && -z ${seen[$name]-} && ! $name =~ ^(ld-|lib(c|m|mvec|dl|pthread|rt|util|resolv|anl)\.so) ]] || continue
            seen[$name]=yes path=$(realpath -- "${path% (*}")
            echo "needed $name $path"
            mapfile -t -O "${#pending[@]}" pending < <(plugins_of "$name" "${path%/*}")
        done <<<"$said"
    done
}
