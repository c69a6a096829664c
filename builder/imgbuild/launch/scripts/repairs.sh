# shellcheck shell=sh disable=SC2154
# Part of start.sh: completes what `adapt` or a build has repaired.

# A compiled program may still look for its files in /tmp, which is the job's own.
for imgbuild_name in /opt/imgbuild/moved/tmp/*; do
    [ ! -e "$imgbuild_name" ] || [ -e "/tmp/${imgbuild_name##*/}" ] || PATH=/usr/bin:/bin ln -s "$imgbuild_name" /tmp/ 2>/dev/null
done

# imgbuild_settings DIRECTORY: gives the home each entry that it lacks. Tasks start side by side, so that is by a rename.
imgbuild_settings() (
    PATH=/usr/bin:/bin
    for entry in "/.imgbuild/home$1"/* "/.imgbuild/home$1"/.[!.]*; do
        name=${entry#/.imgbuild/home}
        case $name in /.config | /.local | /.local/share | /.local/state | /.local/etc) imgbuild_settings "$name" && continue ;; esac
        [ -e "$entry" ] && [ ! -e "$imgbuild_home$name" ] || continue
        mkdir -p "$imgbuild_home$1" && new=$(mktemp -d "$imgbuild_home$1/.imgbuild.XXXXXX") || exit
        cp -RP "$entry" "$new/" && chmod -R u+rwX "$new" && mv -n "$new/${name##*/}" "$imgbuild_home$1/" 2>/dev/null
        rm -rf "$new"
        [ -e "$imgbuild_home$name" ] || exit
    done
)
[ -z "$imgbuild_home_is_own" ] || [ ! -d /.imgbuild/home ] || imgbuild_settings '' || exit
