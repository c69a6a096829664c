# shellcheck shell=sh
# snapshot.sh DIRECTORY: writes each variable of the environment to a file of its name.
# It uses builtins only, because PATH may be anything.
export -p | while read -r _ _name; do
    _name=${_name%%=*}
    case $_name in '' | [0-9]* | *[!A-Za-z0-9_]*) continue ;; esac
    eval "[ -z \"\${$_name+set}\" ] || printf %s \"\$$_name\" >\"\$1/$_name\""
done
: >"$1/.done"
