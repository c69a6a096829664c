# shellcheck shell=sh
# Written by imgbuild. Gives this process the image's environment, however it came into the container.
# A value that the user passed in stays as it is.

# /etc/profile has just reset PATH; startup.sh saved the one that came in.
if [ -n "${imgbuild_path-}" ]; then
    export PATH="$imgbuild_path"
    unset imgbuild_path
fi

# imgbuild_value KIND NAME VALUE [EARLIER]
imgbuild_value() {
    case $1 in image | baked | home) ;; *) return 0 ;; esac
    imgbuild_now=
    eval "imgbuild_now=\${$2+=\$$2}"
    case $1:${IMGBUILD_ENV-} in
        image:)
            # No ENV arrived, as after nsenter: search paths here are another machine's.
            case $2:$imgbuild_now in *PATH:* | "$2":) export "$2=$3" ;; esac
            ;;
        baked:declared)
            if [ -z "$imgbuild_now" ] || [ "$imgbuild_now" = "${4+=$4}" ]; then export "$2=$3"; fi
            ;;
        home:*)
            if [ -z "$imgbuild_now" ] || [ "$imgbuild_now" = "${4+=$4}" ]; then
                export "$2=${HOME:+${HOME%/}}$3"
            fi
            ;;
    esac
    # `apptainer build` expands what it finds in ENV. The user's --env is applied later, and wins.
    if [ "$1" = image ] && [ -n "${__apptainer_cmd__+set}" ] && [ -z "${imgbuild_exact-}" ]; then
        case $3 in *[\$\"\'\`\\]*) export "$2=$3" ;; esac
    fi
}

imgbuild_finish() {
    if [ "$1" != capture ]; then
        if [ -z "${IMGBUILD_ENV-}" ] && [ -z "${__apptainer_cmd__+set}" ] && [ -d /.singularity.d/libs ]; then
            # Apptainer's --nv puts the host's driver there.
            for imgbuild_now in /.singularity.d/libs/*; do
                [ ! -e "$imgbuild_now" ] ||
                    export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/.singularity.d/libs"
                break
            done
        fi
        export IMGBUILD_ENV="$1"
        for imgbuild_now in /etc/imgbuild/env.d/*.sh; do
            # shellcheck source=/dev/null
            [ ! -r "$imgbuild_now" ] || . "$imgbuild_now"
        done
    fi
    unset imgbuild_now
    unset -f imgbuild_value imgbuild_finish
}

