# shellcheck shell=sh disable=SC2154
# Read by each command that stands for an alias; imgbuild_first is the first word that it runs.

# What an alias starts never saw that alias. So inside one, a real program of this name comes first.
if [ -n "${IMGBUILD_IN_ALIAS-}" ]; then
    imgbuild_rest=$PATH:
    while [ -n "$imgbuild_rest" ]; do
        imgbuild_real=${imgbuild_rest%%:*}/${0##*/} imgbuild_rest=${imgbuild_rest#*:}
        case $imgbuild_real in /opt/imgbuild/bin/*) continue ;; esac
        if [ -f "$imgbuild_real" ] && [ -x "$imgbuild_real" ]; then exec "$imgbuild_real" "$@"; fi
    done
fi
export IMGBUILD_ALIAS_DEPTH=$((${IMGBUILD_ALIAS_DEPTH:-0} + 1))
if [ "$IMGBUILD_ALIAS_DEPTH" -gt 20 ]; then
    echo "${0##*/}: this alias leads back to itself, and there is no program of that name" >&2
    exit 127
fi
# As in a shell, a first word that is another alias is followed.
if [ "$imgbuild_first" = "${0##*/}" ] || [ ! -f "/opt/imgbuild/bin/$imgbuild_first" ]; then
    export IMGBUILD_IN_ALIAS=1
fi
