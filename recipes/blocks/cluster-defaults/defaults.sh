# shellcheck shell=sh
# Moves each folder that IMGBUILD_PER_USER names to a place on this node that is the user's alone,
# unless the user has chosen another. Gives a HOME and a TERM where the runtime gave none.

for imgbuild_name in ${IMGBUILD_PER_USER-} HOME; do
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
unset imgbuild_name imgbuild_folder

[ -n "${TERM-}" ] || export TERM=xterm
