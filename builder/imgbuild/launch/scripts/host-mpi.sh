# shellcheck shell=bash disable=SC2034
# --host-mpi, on the host. Each MPI library of the image is covered by a stub that loads the site's, so no run path and
# no script can bring the image's back. confirm-mpi.sh completes this in the container, where /job_mpi has:
#
#   lib/        the stubs, under every name that a program may ask for
#   providers/  a stub for each of libfabric's that loads on the host. Another might find its libraries in the image
#   plugins.so  a stub that loads every plugin, for the check
#   all/        a link to each library that the site's MPI needs. Those that the image lacks are linked into tasks/PID/
#   verbs/      links to the host's own verbs libraries and their providers
#   host/       the host's directories that cannot appear at their own paths
source ./launch.sh
source ./container.sh
source ./find-mpi.sh
source ./mounts.sh
source ./stub.sh

# mount_host_file REAL-PATH: adds the installation that holds it to job_mounts, and sets `inside` to its path there.
mount_host_file() {
    local top=${1%/*} at='' path i
    if ! is_system_library "$1" && [[ $1 =~ ^(/.+)/lib(64|-abi-mpich)?/ ]]; then
        path=${BASH_REMATCH[1]}
        is_below "${HOME:-/}" "$path" || ! is_mountable "$path" || top=$path
    fi
    for ((i = 0; i < ${#job_mpi_mounts[@]}; i += 3)); do
        ! is_below "$1" "${job_mpi_mounts[i]}" || { inside=${job_mpi_mounts[i + 1]}${1#"${job_mpi_mounts[i]}"} && return; }
    done
    is_plain "$1" || { say "--host-mpi: no runtime can mount $1" && return 1; }
    is_mountable "$top" && ! is_system_library "$top" || at=/job_mpi/host
    for path in "${launch_libraries[@]}" "${launch_software[@]}"; do ! is_below "$path" "$top" || at=/job_mpi/host; done
    job_mpi_mounts+=("$top" "$at$top" ro) inside=$at$1
}

# part_of LIBRARY: prints which of an MPI's libraries it is, such as libmpifort.so.12 for Debian's libmpichfort.so.12.4.1.
part_of() { [[ ${1##*/} =~ ^libmpi(ch)?([a-z0-9_]*)(-[0-9a-f]+)?(\.so\.[0-9]+) ]] && echo "libmpi${BASH_REMATCH[2]}${BASH_REMATCH[4]}"; }

family_of() { if [[ $1 == *.so.12 ]]; then echo MPICH; else echo 'Open MPI'; fi; }

# Sets job_mpi and the job_mpi_ variables.
plan_host_mpi() {
    local library main part path parts=() files=() traced inside
    job_mpi=$launch_mpi
    [[ -n $launch_host_mpi ]] || return 0
    library=$(find_host_mpi) && main=$(part_of "$library") || return
    job_mpi_family=$(family_of "$main") job_mpi_library=$library
    for path in "${launch_libraries[@]}"; do part=$(part_of "$path") && parts+=("$part"); done
    if [[ " ${parts[*]} " =~ \ libmpi\.so\.[0-9]+ && " ${parts[*]} " != *" $main "* ]]; then
        say "--host-mpi: the image's programs are built for $(family_of "${BASH_REMATCH[0]}"), and $library is of the $job_mpi_family family. Use an MPI of the image's family, or build the image for the site's"
        return 1
    fi
    for path in "$library" "${library%/*}"/{,../}libmpi{,ch}{fort,cxx,_mpifh,_usempif08,_usempi_ignore_tkr,_cxx}.so."${main##*.}"; do
        [[ -e $path && " ${job_mpi_parts[*]} " != *" $(part_of "$path") "* ]] || continue
        mount_host_file "$(realpath -- "$path")" || return
        files+=("$path") job_mpi_parts+=("$(part_of "$path")" "$inside")
    done
    # The MPI may know its own files by a path that leads through a link.
    is_system_library "$library" || mount_host_file "$library" || return
    traced=$(trace_host_mpi "${files[@]}") && plan_libraries "$traced" && plan_mpi_variables && plan_launcher "$library" && plan_covers
}

# plan_libraries TRACED: decides which of the host's libraries the container gets, and how.
plan_libraries() {
    local kind name path inside variable
    while read -r kind name path; do
        mount_host_file "$path" || return
        if [[ $name =~ ^lib(ibverbs|rdmacm|mlx[45]|efa)\.so || $kind$path == plugin*rdmav* ]] && is_system_library "$path"; then
            job_mpi_links+=("verbs/$name" "$inside")
        elif [[ $kind == plugin ]]; then
            job_mpi_plugins+=("$inside") variable=''
            [[ $name != *-fi.so* ]] || { job_mpi_providers+=("$inside") && add_to_path FI_PROVIDER_PATH /job_mpi/providers; }
            [[ $inside != /job_mpi/*/openmpi*/mca_* ]] || variable=OMPI_MCA_mca_base_component_path
            [[ $inside != /job_mpi/*/pmix/* ]] || variable=PMIX_MCA_mca_base_component_path
            [[ -z $variable ]] || add_to_path "$variable" "${inside%/*}"
        else
            job_mpi_links+=("all/$name" "$inside")
            # These carry the messages, so they must be the site's, whatever the image has.
            [[ ! $name =~ ^lib(fabric|uc[cmpst]|pmi[x2]?|open-(pal|rte)|ibverbs|rdmacm)\.so ]] || job_mpi_core+=("$inside")
        fi
    done <<<"$1"
}

# add_to_path NAME DIRECTORY: in job_mpi_values.
add_to_path() {
    local i
    for i in "${!job_mpi_values[@]}"; do
        [[ ${job_mpi_values[i]} == "$1="* ]] || continue
        [[ :${job_mpi_values[i]#*=}: == *":$2:"* ]] || job_mpi_values[i]+=:$2
        return 0
    done
    job_mpi_values+=("$1=$2")
}

# The site's settings for its MPI beat the image's. The paths in them are those of the container.
plan_mpi_variables() {
    local name value inside values=() prefix=${job_mpi_parts[1]%/lib*/*}
    [[ $prefix != /job_mpi/* || $prefix == /job_mpi/host/usr* ]] || values+=("OPAL_PREFIX=$prefix")
    [[ ! -e ${job_mpi_library%/lib*/*}/bin/impi_info ]] || values+=("I_MPI_ROOT=$prefix")
    for name in $(compgen -e | grep -E '^(UC[XC]|FI|OMPI_MCA|I_MPI|MPICH|MPIR_CVAR|MV2|MVP|PSM[23]?|HCOLL)_|^OPAL_PREFIX$'); do
        value=${!name}
        if [[ $value == /* ]] && is_software "$value" && ! is_fabric_file "$name" "$value"; then
            value=$(realpath -- "$value") && mount_host_file "$value$([[ ! -d $value ]] || echo /.)" || return
            value=${inside%/.}
        fi
        values+=("$name=$value")
    done
    job_mpi_values=("${values[@]}" "${job_mpi_values[@]}")
}

# plan_launcher LIBRARY: chooses srun's --mpi. With a wrong one, each task would be rank 0 of 1.
plan_launcher() {
    local needed=pmi2 loads
    loads=$(LD_LIBRARY_PATH=${1%/*}:${LD_LIBRARY_PATH-} ldd "$1")${I_MPI_PMI_LIBRARY-}
    [[ $job_mpi_family == MPICH && $loads != *libpmix* ]] || needed=pmix
    if [[ $loads == *libpals* ]]; then # Cray's, which Slurm starts by default, and which reads slurmd's files.
        job_mpi_mounts+=(/var/spool/slurmd /var/spool/slurmd 'rw?')
    elif [[ -z $launch_mpi ]]; then
        job_mpi=$needed
    elif [[ ${launch_mpi%%_*} != @("$needed"|none) && ${launch_command[0]-} != /opt/launchers/* ]]; then
        say "--host-mpi: $1 starts with --mpi $needed. With $launch_mpi, each task would be rank 0 of 1"
        return 1
    fi
}

# Covers each of the image's MPI libraries. C++'s bindings are a thin layer, and stay if the site has none.
plan_covers() {
    local path part
    job_mpi_mounts+=("$job_work/mpi" /job_mpi rw)
    for path in "${launch_libraries[@]}"; do
        part=$(part_of "$path") || continue
        if [[ " ${job_mpi_parts[*]} " != *" $part "* ]]; then
            [[ $part != *cxx* ]] || continue
            job_mpi_parts+=("$part" "$part, which $job_mpi_family in ${job_mpi_library%/*} does not have")
        fi
        job_mpi_mounts+=("$job_work/mpi/lib/$part" "$path" ro)
    done
}

# write_host_mpi DIRECTORY: on each node.
write_host_mpi() {
    local i name loaded
    [[ -n $launch_host_mpi ]] || return 0
    mkdir -p "$1"/{lib,all,verbs,providers,tasks} && assignments 'export ' "${job_mpi_values[@]}" >"$1/values" || return
    for ((i = 0; i < ${#job_mpi_parts[@]}; i += 2)); do
        name=${job_mpi_parts[i]} loaded=("${job_mpi_parts[i + 1]}")
        [[ ${loaded[0]} != /* ]] || loaded+=("${job_mpi_parts[1]}" "${job_mpi_core[@]}")
        stub_library "$job_mpi_library" "${loaded[@]}" >"$1/lib/$name" || return
        [[ $name != *.12 ]] || ln -s "$name" "$1/lib/libmpich${name#libmpi}"
    done
    for name in "${job_mpi_providers[@]}"; do stub_library "$job_mpi_library" "$name" >"$1/providers/${name##*/}" || return; done
    ln -s "${job_mpi_parts[0]}" "$1/lib/libmpi.so" || return
    stub_library "$job_mpi_library" "/job_mpi/lib/${job_mpi_parts[0]}" "${job_mpi_plugins[@]}" >"$1/plugins.so" || return
    for ((i = 0; i < ${#job_mpi_links[@]}; i += 2)); do ln -sf "${job_mpi_links[i + 1]}" "$1/${job_mpi_links[i]}" || return; done
}
