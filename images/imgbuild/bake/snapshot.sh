# shellcheck shell=sh
# snapshot.sh DIRECTORY: writes each variable of the environment to a file of its name.
# It uses builtins only, because PATH may be anything.
export -p | while read -r _ imgbuild_name; do
    imgbuild_name=${imgbuild_name%%=*}
    case $imgbuild_name in '' | [0-9]* | *[!A-Za-z0-9_]*) continue ;; esac
    eval "[ -z \"\${$imgbuild_name+set}\" ] || printf %s \"\$$imgbuild_name\" >\"\$1/$imgbuild_name\""
done
: >"$1/.done"
