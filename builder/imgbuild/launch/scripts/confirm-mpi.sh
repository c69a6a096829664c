# shellcheck shell=sh disable=SC2154
# Part of start.sh, for --host-mpi. It adds the libraries that the image lacks, and asks the image's own loader whether
# the command gets the site's MPI and no other. host-mpi.sh describes /job_mpi.

# imgbuild_completed FILE LINKS: links what the file lacks into that directory. Prints what is still wrong.
imgbuild_completed() {
    added=yes
    while [ -n "$added" ]; do
        said=$(imgbuild_loads "$1") wrong='' added=''
        while read -r line; do
            case $line in
                *'=> not found') name=${line% =>*} ;;
                *': version '*'not found'*) name=${line%%: version *} && name=${name##*/} ;;
                *'error while loading'*) name=${line#*libraries: } && name=${name%%:*} ;;
                *) continue ;;
            esac
            if [ -e "/job_mpi/all/$name" ] && [ ! -e "$2/$name" ]; then
                PATH=/usr/bin:/bin ln -s "/job_mpi/all/$name" "$2/" && added=yes
            else
                wrong=${wrong:-${line#"$1: "}}
            fi
        done <<SAID
$said
SAID
    done
    printf %s "$wrong"
}

# imgbuild_confirm_program FILE: fails if it is no MPI program.
imgbuild_confirm_program() {
    said=$(imgbuild_loads "$1" yes)
    case $said in
        *libmpi*.so*) ;;
        *)
            ! PATH=/usr/bin:/bin grep -qs -e MPIR_Err_create_code -e ompi_mpi_instance_init "$1" ||
                imgbuild_refuse "--host-mpi: $1 is linked with its MPI statically, so the site's cannot replace it"
            return 1
            ;;
    esac
    while read -r line; do
        name=${line%% *} && path=${line#*=> } && path=${path% (*}
        case $line in
            libmpi*', which '*) imgbuild_refuse "--host-mpi: $1 needs ${line% =>*}" ;;
            'undefined symbol: '*[Mm][Pp][Ii]*)
                name=${line#*: }
                imgbuild_refuse "--host-mpi: $1 calls ${name%%[!A-Za-z0-9_]*}, which $imgbuild_host_mpi lacks. Use a newer MPI of the site's, or build the image with an older one"
                ;;
        esac
        case ${name##*/} in libmpi*cxx*) ;; libmpi.so* | libmpich* | libmpifort* | libmpi_* | libmpi-*)
            # The site's libraries are those that the stubs name.
            PATH=/usr/bin:/bin grep -qsF "$path" /job_mpi/lib/* || imgbuild_is_stub "$path" ||
                imgbuild_refuse "--host-mpi: $1 would load $name from $path, which is not the site's. If the image is in a registry, submit it as a file"
            ;;
        esac
    done <<SAID
$said
SAID
}

imgbuild_is_stub() {
    # shellcheck disable=SC3013
    for stub in /job_mpi/lib/*; do [ ! "$1" -ef "$stub" ] || return 0; done
    return 1
}

# imgbuild_confirm_mpi COMMAND...: prints the directories for LD_LIBRARY_PATH.
imgbuild_confirm_mpi() {
    [ -n "$imgbuild_loader" ] || imgbuild_refuse "--host-mpi: the image has no glibc, which $imgbuild_host_mpi needs"
    own=${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} first=''
    # The host's verbs libraries know its adapters. If they do not load here, the image's own must do.
    for verbs in :/job_mpi/verbs ''; do
        links=$(PATH=/usr/bin:/bin mktemp -d /job_mpi/tasks/XXXXXX) || exit
        export LD_LIBRARY_PATH="/job_mpi/lib$verbs:$links$own"
        for file in /job_mpi/plugins.so ${verbs:+/job_mpi/verbs/*}; do
            wrong=$([ ! -e "$file" ] || imgbuild_completed "$file" "$links") && [ -z "$wrong" ] || break
        done
        first=${first:-$wrong}
        [ -n "$wrong" ] || break
    done
    case ${wrong:+$first} in *GLIBC_*)
        name=${first##*required by } && name=${name%)} && version=${first#*GLIBC_}
        imgbuild_refuse "--host-mpi: the host's ${name##*/} needs glibc ${version%%\'*}, which is newer than the image's. Build the image on a newer base"
        ;;
    esac
    [ -z "$wrong" ] || imgbuild_refuse "--host-mpi: $imgbuild_host_mpi does not load in the image: $wrong"
    for file in /job_mpi/lib/libmpi[!c]*.so.*; do imgbuild_completed "$file" "$links" >/dev/null; done
    imgbuild_confirm_program /job_mpi/lib/libmpi.so

    is_found=''
    set -f
    # shellcheck disable=SC2048,SC2086
    set -- $*
    set +f
    for word; do
        file=$(command -v -- "$word") && [ -f "$file" ] && [ -x "$file" ] || continue
        ! imgbuild_confirm_program "$file" || is_found=yes
    done
    file=$(command -v python3 || command -v python)
    [ -n "$is_found" ] || for file in "${file%/bin/*}"/lib/python3*/*-packages/mpi4py/MPI.[ac]*.so; do
        [ ! -e "$file" ] || imgbuild_confirm_program "$file" || :
    done
    echo "$LD_LIBRARY_PATH"
}

imgbuild_use_host_mpi() {
    LD_LIBRARY_PATH=$(imgbuild_confirm_mpi "$@") || exit
    export LD_LIBRARY_PATH
    case $LD_LIBRARY_PATH in /job_mpi/lib:/job_mpi/verbs:*)
        for imgbuild_name in /job_mpi/verbs/lib*-rdmav*.so; do
            imgbuild_value=${imgbuild_name#*/lib}
            [ ! -e "$imgbuild_name" ] || export RDMAV_DRIVERS="${RDMAV_DRIVERS:+$RDMAV_DRIVERS:}${imgbuild_value%-rdmav*}"
        done
        ;;
    esac
    [ -z "$imgbuild_is_job" ] || [ "${SLURM_PROCID:-0}" != 0 ] || echo "job: the MPI is the site's $imgbuild_host_mpi" >&2
}
