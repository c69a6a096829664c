# shellcheck shell=sh
# imgbuild_stay WORKDIR COUNT WORD...: the first COUNT words are the entrypoint, and the rest are its arguments.
# If an argument names a file in the current directory, this starts the entrypoint here. Otherwise it returns.
imgbuild_stay() {
    imgbuild_workdir=$1 imgbuild_count=$2 imgbuild_number=0 imgbuild_found='' imgbuild_last=''
    shift 2
    for imgbuild_word; do
        [ $((imgbuild_number += 1)) -gt "$imgbuild_count" ] || continue
        for imgbuild_path in "$imgbuild_word" "${imgbuild_word#*=}"; do
            case $imgbuild_path in /*) ;; *) [ ! -e "$imgbuild_path" ] || imgbuild_found=yes ;; esac
        done
    done
    [ -n "$imgbuild_found" ] || return 0
    # What the entrypoint itself names is still taken from WORKDIR.
    imgbuild_number=0
    for imgbuild_word; do
        shift
        if [ $((imgbuild_number += 1)) -le "$imgbuild_count" ]; then
            imgbuild_found=$imgbuild_workdir/$imgbuild_word
            if [ "$imgbuild_last" = -m ]; then
                export PYTHONPATH="$imgbuild_workdir${PYTHONPATH:+:$PYTHONPATH}"
            elif [ "${imgbuild_word#/}" = "$imgbuild_word" ] && [ -e "$imgbuild_found" ]; then
                case $imgbuild_word in
                    */*) imgbuild_word=$imgbuild_found ;;
                    *) [ "$imgbuild_number" -eq 1 ] || [ -d "$imgbuild_found" ] || imgbuild_word=$imgbuild_found ;;
                esac
            fi
            imgbuild_last=$imgbuild_word
        fi
        set -- "$@" "$imgbuild_word"
    done
    command exec "$@"
}
