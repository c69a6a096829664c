# shellcheck shell=sh
# Moves each folder that IMGBUILD_PER_USER names to a place on this node that is the user's alone,
# unless the user has chosen another. Gives a HOME and a TERM where the runtime gave none.

imgbuild_names=${IMGBUILD_PER_USER-}
while [ "${imgbuild_names#*:}" != "$imgbuild_names" ]; do
    imgbuild_names="${imgbuild_names%%:*} ${imgbuild_names#*:}"
done
for imgbuild_name in $imgbuild_names HOME; do
    eval "imgbuild_folder=\${$imgbuild_name-}"
    case $imgbuild_name=$imgbuild_folder in
        HOME= | HOME=/ | HOME=/nonexistent) imgbuild_folder=home ;;
        *=/var/cache/imgbuild/?*) ;;
        *) continue ;;
    esac
    if imgbuild_folder=$(/bin/sh /etc/imgbuild/private-folder.sh "${imgbuild_folder##*/}"); then
        export "$imgbuild_name=$imgbuild_folder"
    fi
done
unset imgbuild_names imgbuild_name imgbuild_folder

[ -n "${TERM-}" ] || export TERM=xterm
