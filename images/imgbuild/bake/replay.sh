# shellcheck shell=sh
# Gives this process the image's environment, however it came into the container.
# A value that the user passed in stays as it is.

# /etc/profile has just reset PATH; startup.sh saved the one that came in.
if [ -n "${imgbuild_path-}" ]; then
    export PATH="$imgbuild_path"
    unset imgbuild_path
fi

# Which runtime's own converter, if any, has rewritten ENV on its way here.
imgbuild_converter=
if [ -n "${__apptainer_cmd__+set}" ]; then
    [ -n "${imgbuild_exact-}" ] || imgbuild_converter=apptainer
elif [ -e /.lock ] && [ -r /etc/rc ] && read -r imgbuild_now </etc/rc; then
    case $imgbuild_now in '# Converted by imgbuild'*) ;; *) imgbuild_converter=enroot ;; esac
fi

# With the usual export "$1=$2", Apptainer's shell expands a ~ at the start of the value.
imgbuild_export() { eval "export $1=\"\$2\""; }

# imgbuild_value KIND NAME VALUE [EARLIER]
imgbuild_value() {
    case ${imgbuild_capture-}$1 in image | baked | home | default) ;; *) return 0 ;; esac
    eval "imgbuild_now=\${$2+=\$$2}"
    case $1:${IMGBUILD_ENV-} in
        image:)
            # No ENV arrived, as after nsenter: search paths here are another machine's.
            case $2:$imgbuild_now in *PATH:* | "$2":) imgbuild_export "$2" "$3" ;; esac
            ;;
        baked:declared)
            if [ -z "$imgbuild_now" ] || [ "$imgbuild_now" = "${4+=$4}" ]; then imgbuild_export "$2" "$3"; fi
            ;;
        default:*) [ -n "$imgbuild_now" ] || imgbuild_export "$2" "$3" ;;
        home:*)
            if [ -z "$imgbuild_now" ] || [ "$imgbuild_now" = "${4+=$4}" ]; then
                export "$2=${HOME:+${HOME%/}}$3"
            fi
            ;;
    esac
    case $1:$imgbuild_converter in
        # The user's --env is applied after this script, and wins.
        image:apptainer) case $3 in *[\$\"\'\`\\]*) imgbuild_export "$2" "$3" ;; esac ;;
        image:enroot) if imgbuild_mangled "$2" "$3" "${imgbuild_now#=}"; then imgbuild_export "$2" "$3"; fi ;;
    esac
}

# imgbuild_mangled NAME VALUE FOUND: whether FOUND is what `enroot import` makes of VALUE.
imgbuild_mangled() {
    set -- "$@" '
' '}'
    # shellcheck disable=SC2016
    case $1=$2 in
        ENROOT_*) [ -z "$3" ] ;;
        *"$4"*) [ "$3" = "${2%%"$4"*}" ] ;;
        *'${'*"$5"*) case $3 in "${2%%'${'*}"*"${2##*"$5"}") ;; *) false ;; esac ;;
        "$1="[\"\'\\]*[\"\'\\]) case $2 in ?"$3"? | ??"$3"??) ;; *) false ;; esac ;;
        *) false ;;
    esac
}

imgbuild_scripts() {
    [ -z "${imgbuild_capture-}" ] || return 0
    for imgbuild_now in /etc/imgbuild/env.d/*.sh; do
        # shellcheck source=/dev/null
        [ ! -r "$imgbuild_now" ] || . "$imgbuild_now"
    done
}

imgbuild_finish() {
    # The image's own glvnd comes before the one that --nv has brought. Only the vendor's libraries are the host's.
    if [ -z "${imgbuild_capture-}" ] && [ -d /.imgbuild/glvnd ]; then
        for imgbuild_now in /.singularity.d/libs/lib*GL*; do
            [ -e "$imgbuild_now" ] || continue
            case :${LD_LIBRARY_PATH-}: in
                *:/.imgbuild/glvnd:*) ;;
                *) export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/.imgbuild/glvnd" ;;
            esac
        done
    fi
    if [ -z "${IMGBUILD_ENV-}${imgbuild_capture-}${__apptainer_cmd__+set}" ] && [ -d /.singularity.d/libs ]; then
        # Apptainer's --nv puts the host's driver there.
        for imgbuild_now in /.singularity.d/libs/*; do
            [ ! -e "$imgbuild_now" ] ||
                export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/.singularity.d/libs"
            break
        done
    fi
    export IMGBUILD_ENV="$1"
    unset imgbuild_now imgbuild_converter
    unset -f imgbuild_export imgbuild_value imgbuild_mangled imgbuild_scripts imgbuild_finish
}

