#!/bin/sh
# The last build step. It finds out what the image's start-up files set, and writes the files that
# give every way into the container the same environment:
#
#   /.imgbuild/values.sh                 one call of imgbuild_value for each finding
#   /etc/profile.d/00-imgbuild.sh        replay.sh with those calls, for shells
#   /.singularity.d/env/91-imgbuild.sh   the same, for Apptainer
#   /.imgbuild/report                    KIND, NAME and TEXT, each ended by NUL, for imgbuild to read
#
#   bake.sh [--user USER] [--no-files | --file FILE...] [--exclude PATTERN]... [--declared NAME...]
#           [--only-entrypoint] [--workdir DIRECTORY] [-- ENTRYPOINT...]
#
# With --only-entrypoint it writes what that sets to /.imgbuild/entrypoint, for a baking that finds it in build/.
set -eu
umask 022
_path=${PATH-}
PATH=/usr/sbin:/usr/bin:/sbin:/bin:$_path
_here=/.imgbuild
_user=0 _only_entrypoint=
# shellcheck source-path=SCRIPTDIR source=rules.sh
. "$_here/rules.sh"
# shellcheck source-path=SCRIPTDIR source=observe.sh
. "$_here/observe.sh"
# shellcheck source-path=SCRIPTDIR source=judge.sh
. "$_here/judge.sh"
# shellcheck source-path=SCRIPTDIR source=isolate.sh
. "$_here/isolate.sh"
# shellcheck source-path=SCRIPTDIR source=closed.sh
. "$_here/closed.sh"

as_user() { PATH=$_path "$_here/user.sh" exec "$_user" "$@"; }

make_command() { "$_here/make-command.sh" "$1" "$2" "$(command -v bash || echo /bin/sh)"; }

# What a base from imgbuild left out stays out.
# shellcheck source=/dev/null
[ ! -r "$_here/options.sh" ] || _excluded=$(. "$_here/options.sh" && printf %s "$_excluded")

while [ "$#" -gt 0 ]; do
    case $1 in
        --user) _user=$2 && shift ;;
        --workdir) _workdir=$2 && shift ;;
        --no-files) _read_files= ;;
        --file) _files=$_files$2$_newline && shift ;;
        --exclude) case "$_excluded " in *" $2 "*) ;; *) _excluded="$_excluded $2" ;; esac && shift ;;
        --only-entrypoint) _only_entrypoint=yes _in_a_hurry=yes _read_files='' _files='' ;;
        --declared) ;;
        --) shift && break ;;
        -*) fail "bake.sh: unknown option $1" ;;
        *) _declared="$_declared$1 " ;;
    esac
    shift
done

# Puts a line at the top of a start-up file, which lets startup.sh read that file instead.
shield() {
    read_value "$1" || return 0
    case $_value in *"$_here/startup.sh"*) return 0 ;; esac
    # shellcheck disable=SC2016
    printf '[ ! -r %s ] || { imgbuild_file=${BASH_SOURCE:-%s}; . %s; [ -z "$imgbuild_read" ] || return 0; }\n%s' \
        "$_here/startup.sh" "$(quote "$1")" "$_here/startup.sh" "$_value" >"$1"
}

write_replay() {
    [ -d "${1%/*}" ] || mkdir -p "${1%/*}"
    # The image's own scripts may change HOME, so they come before the values that follow it.
    {
        echo "# Written by imgbuild: gives this process the image's environment."
        cat "$_here/replay.sh" "$_work/values" "$_here/mpiexec.sh"
        echo imgbuild_scripts
        read_value "$_work/values-home" && printf %s "$_value"
        echo "imgbuild_finish $_marker"
    } >"$1"
    chmod 644 "$1"
}

start_work
# shellcheck disable=SC2016
users_home() { as_user /bin/sh -c 'printf %s "${HOME%/}"'; }
if ! _home=$(users_home 2>/dev/null); then
    # BusyBox can become a user only by name, so it has one until baking ends.
    [ ! -e /etc/passwd ] || cp -p /etc/passwd "$_work/passwd"
    _entry=$("$_here/user.sh" entry "$_user" imgbuild-baking) && printf '\n%s\n' "$_entry" >>/etc/passwd
    _user=imgbuild-baking
    _home=$(users_home)
fi
# Baking runs after every edit, so it starts no process that it can do without.
if [ "$_user:${HOME-}" = "0:$_home" ]; then as_user() { PATH=$_path "$@"; }; fi
start_judging

# For survey.sh, which must not take what was left out on purpose for something that is missing.
for _name in _files _read_files _excluded _declared; do
    eval "_value=\$$_name"
    printf %s= "$_name" && quote "$_value" && echo
done >"$_here/options.sh"

rm -f "$_here/values.sh"
write_replay /etc/profile.d/00-imgbuild.sh
grep -qs 'profile\.d' /etc/profile || echo '. /etc/profile.d/00-imgbuild.sh' >>/etc/profile
for _file in $_system_files; do shield "$_file"; done
if [ -n "$_read_files" ]; then
    for _file in .bash_profile .bash_login .profile .bashrc; do shield "$_home/$_file"; done
fi

if [ -n "$_only_entrypoint" ]; then
    judge_entrypoint "$_here/entrypoint" "$@"
    exit
elif [ -d "$_here/build/entrypoint" ]; then
    _first_file=$_here/build/entrypoint/values$_newline
    cat "$_here/build/entrypoint/report" >>"$_work/report"
fi
judge "$@"
report_closed
if [ "$_user" = imgbuild-baking ]; then
    rm /etc/passwd && { [ ! -e "$_work/passwd" ] || cp -p "$_work/passwd" /etc/passwd; }
fi

cat "$_work/values" "$_work/values-home" >"$_here/values.sh"
cp "$_work/report" "$_here/report"
write_replay /etc/profile.d/00-imgbuild.sh
write_replay /.singularity.d/env/91-imgbuild.sh
# Earlier steps left their helpers and scripts in build/.
rm -rf /var/lib/apt/lists/* "$_here/build"
