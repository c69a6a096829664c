#!/bin/sh
# Acts for one of the image's users. USER is NAME or UID, with or without :GROUP, as Docker reads it.
#
#   user.sh check USER             fails if the image has no such user
#   user.sh chown USER PATH...
#   user.sh mkdir USER PATH        makes it and its missing parents, for that user
#   user.sh entry USER NAME        prints a line of /etc/passwd that gives the user that name
#   user.sh exec USER COMMAND...
set -eu
_path=${PATH-}
PATH=/usr/sbin:/usr/bin:/sbin:/bin:$_path
_action=$1 _user=$2
shift 2

fail() {
    printf 'imgbuild: %s\n' "$1" >&2
    exit 1
}

_uid=${_user%%:*} _gid=0 _home=/ _name=
if [ -r /etc/passwd ]; then
    while IFS=: read -r _n _ _u _g _ _h _; do
        if [ "$_n" = "$_uid" ] || [ "$_u" = "$_uid" ]; then
            _name=$_n _uid=$_u _gid=$_g _home=$_h
            break
        fi
    done </etc/passwd
fi
case $_uid in *[!0-9]*) fail "the image has no user \"$_uid\"; add it in an earlier run step" ;; esac
case $_user in *:*) _gid=${_user#*:} _name= ;; esac
case $_gid in *[!0-9]*) _gid=$(grep "^$_gid:" /etc/group | cut -d: -f3) ;; esac
[ -n "$_gid" ] || fail "the image has no group \"${_user#*:}\"; add it in an earlier run step"

# For a file's owner, a number alone is the group's too.
case $_user in *[!0-9]*) _owner=$_uid:$_gid ;; *) _owner=$_uid:$_uid ;; esac
case $_action in
    check) exit 0 ;;
    entry) echo "$1:x:$_uid:$_gid::$_home:/bin/sh" && exit 0 ;;
    chown) exec chown -hR "$_owner" "$@" ;;
    mkdir)
        [ ! -d "$1" ] || exit 0
        _top=$1
        while [ ! -d "${_top%/*}/" ]; do _top=${_top%/*}; done
        mkdir -p "$1" && exec chown -hR "$_owner" "$_top"
        exit 1
        ;;
esac

case ${HOME:-/root} in /root | /) export HOME="$_home" ;; esac
set -- "$(command -v env)" PATH="$_path" "$@"
if [ "$_uid:$_gid" = "$(id -u):$(id -g)" ]; then
    exec "$@"
elif setpriv --help 2>&1 | grep -q -e --reuid; then
    _groups=--clear-groups
    [ -z "$_name" ] || _groups=--init-groups
    exec setpriv --reuid "$_uid" --regid "$_gid" "$_groups" "$@"
elif [ -n "$_name" ] && command -v su >/dev/null; then
    # shellcheck disable=SC2016
    exec su -p -s /bin/sh -c 'exec "$0" "$@"' -- "$_name" "$@"
fi
fail "cannot become the user $_uid: the image has neither setpriv nor su"
