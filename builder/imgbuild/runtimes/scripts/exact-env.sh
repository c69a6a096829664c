# shellcheck shell=sh
# exact-env.sh DIRECTORY NAME=VALUE... COMMAND...: a build's step under Apptainer, whose variables must not reach it,
# except those of the fakeroot(1) that it starts.
cd "$1" && shift && PATH=/usr/bin:/bin || exit
[ -z "${FAKEROOTKEY-}" ] || set -- "FAKEROOTKEY=$FAKEROOTKEY" "LD_PRELOAD=/.singularity.d/libs/${LD_PRELOAD##*/}" \
    FAKEROOTDONTTRYCHOWN=1 FAKED_MODE=unknown-is-root "$@"
exec env -i "$@"
