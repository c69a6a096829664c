# shellcheck shell=sh
# Moves each directory that IMGBUILD_PER_USER names to a place on this node that is the user's alone,
# unless the user has chosen another. Gives a HOME and a TERM where the runtime gave none.

imgbuild_names=${IMGBUILD_PER_USER-}
while [ "${imgbuild_names#*:}" != "$imgbuild_names" ]; do
    imgbuild_names="${imgbuild_names%%:*} ${imgbuild_names#*:}"
done
for imgbuild_name in $imgbuild_names HOME; do
    eval "imgbuild_directory=\${$imgbuild_name-}"
    case $imgbuild_name=$imgbuild_directory in
        HOME= | HOME=/ | HOME=/nonexistent) imgbuild_directory=home ;;
        *=/var/cache/imgbuild/?*) ;;
        *) continue ;;
    esac
    if imgbuild_directory=$(/bin/sh /etc/imgbuild/private-folder.sh "${imgbuild_directory##*/}"); then
        export "$imgbuild_name=$imgbuild_directory"
    fi
done
unset imgbuild_names imgbuild_name imgbuild_directory

[ -n "${TERM-}" ] || export TERM=xterm
