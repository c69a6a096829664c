# shellcheck shell=sh disable=SC2154,SC2034
# Reads the start-up file $imgbuild_file, whose first line sent us here, and then takes back whatever
# it did a second time. So prompts, functions and anything added later still work, while a baked search
# path does not grow in nested shells and a baked value does not beat the user's own.
# Sets imgbuild_read when the caller has nothing left to do.

if [ -n "${imgbuild_entering-}" ]; then
    imgbuild_entering='' imgbuild_read=''
    return 0
fi

# shellcheck source=/dev/null
[ ! -r /etc/profile.d/00-imgbuild.sh ] || . /etc/profile.d/00-imgbuild.sh

if [ -n "${imgbuild_capture-}" ]; then
    # While baking, a file that several others read counts once.
    imgbuild_key=${imgbuild_file##*/}
    case ${imgbuild_seen-} in *"/$imgbuild_key/"*) imgbuild_read=yes && return 0 ;; esac
    imgbuild_seen=${imgbuild_seen-}/$imgbuild_key/
elif [ -z "${imgbuild_stack-}" ] && [ -r /.imgbuild/values.sh ]; then
    # shellcheck disable=SC2317,SC2329
    imgbuild_value() {
        case $1 in baked | home | overruled) eval "imgbuild_had_$2=\${$2+=\$$2}" ;; esac
    }
    # shellcheck source=/dev/null
    . /.imgbuild/values.sh
fi

[ "$imgbuild_file" != /etc/profile ] || imgbuild_path=$PATH
imgbuild_stack="$imgbuild_file
${imgbuild_stack-}"
[ -z "${imgbuild_capture-}" ] || printf %s "$imgbuild_stack" >|"$imgbuild_capture/reading"
imgbuild_entering=yes
# shellcheck source=/dev/null
. "$imgbuild_file"
imgbuild_stack=${imgbuild_stack#*
}
[ -z "${imgbuild_capture-}" ] || printf %s "$imgbuild_stack" >|"$imgbuild_capture/reading"

if [ -z "$imgbuild_stack" ] && [ -r /.imgbuild/values.sh ]; then
    # shellcheck disable=SC2317,SC2329
    imgbuild_value() {
        case $1 in
            baked | overruled) ;;
            home) set -- "$1" "$2" "${HOME:+${HOME%/}}$3" ;;
            alias) unalias "$2" 2>/dev/null || : && return 0 ;;
            *) return 0 ;;
        esac
        eval "imgbuild_had=\${imgbuild_had_$2-} imgbuild_now=\${$2-}; unset imgbuild_had_$2"
        [ -n "$imgbuild_had" ] || return 0
        imgbuild_had=${imgbuild_had#=}
        case $2=$imgbuild_now in
            PATH=* | *PATH=/*:* | *PATH=:* | *_DIRS=/*:*)
                imgbuild_new='' imgbuild_now=$imgbuild_now:
                while [ -n "$imgbuild_now" ]; do
                    case ::$imgbuild_new:$imgbuild_had:$3: in
                        *:"${imgbuild_now%%:*}":*) ;;
                        *) [ ! -e "${imgbuild_now%%:*}" ] || imgbuild_new=$imgbuild_new${imgbuild_now%%:*}: ;;
                    esac
                    imgbuild_now=${imgbuild_now#*:}
                done
                imgbuild_had=${imgbuild_had:+$imgbuild_new$imgbuild_had}
                export "$2=${imgbuild_had:-${imgbuild_new%:}}"
                ;;
            "$2=$3") export "$2=$imgbuild_had" ;;
            "$2="*"$imgbuild_had"*)
                # As after FLAGS="$FLAGS -g": what was added is in the baked value already.
                imgbuild_new=${imgbuild_now%%"$imgbuild_had"*} imgbuild_now=${imgbuild_now#*"$imgbuild_had"}
                case $3 in "$imgbuild_new"*"$imgbuild_now") export "$2=$imgbuild_had" ;; esac
                ;;
        esac
    }
    # shellcheck source=/dev/null
    . /.imgbuild/values.sh
    unset -f imgbuild_value
    unset imgbuild_had imgbuild_now imgbuild_new imgbuild_path imgbuild_stack imgbuild_file
    # enroot starts /etc/rc in a login shell, which would next read the profile of a home that is the host's.
    if [ "$0" = /etc/rc ] && [ -r /proc/self/mountinfo ]; then
        while read -r _ _ _ _ imgbuild_now _; do
            case $imgbuild_now in /) ;; *) case ${HOME-}/ in "$imgbuild_now"/*) break ;; esac ;; esac
        done </proc/self/mountinfo
        # shellcheck source=/dev/null
        [ -z "$imgbuild_now" ] || { unset imgbuild_now && . /etc/rc; }
    fi
fi
imgbuild_read=yes
