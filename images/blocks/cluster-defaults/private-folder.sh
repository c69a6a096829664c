# shellcheck shell=sh
# private-folder.sh NAME: makes a node-local directory that only this user can enter, and prints its path.
PATH=/usr/bin:/bin
umask 077
uid=$(id -u)

# Users who are remapped to root all have uid 0, so the name takes the uid outside the namespace.
outside=$uid
if [ -r /proc/self/uid_map ]; then
    while read -r first mapped count; do
        if [ "$uid" -ge "$first" ] && [ "$uid" -lt $((first + count)) ]; then outside=$((mapped + uid - first)); fi
    done </proc/self/uid_map
fi

# Anybody may have taken the name first, with a directory or a link. TMPDIR is not used: it may be shared storage.
for directory in "/tmp/imgbuild-$outside" "/var/tmp/imgbuild-$outside" "/dev/shm/imgbuild-$outside" ''; do
    [ -n "$directory" ] || directory=$(mktemp -d "/tmp/imgbuild-$outside.XXXXXX" 2>/dev/null) || exit 1
    mkdir "$directory" 2>/dev/null
    # shellcheck disable=SC3067
    if [ -d "$directory" ] && [ ! -L "$directory" ] && [ -O "$directory" ] && chmod 700 "$directory" && mkdir -p "$directory/$1"; then
        echo "$directory/$1"
        exit 0
    fi 2>/dev/null
done
exit 1
