# shellcheck shell=sh disable=SC2154
# Part of start.sh, for --resume under a plugin, where the command itself would get Slurm's TERM. This shell stays,
# and sends it $imgbuild_shield instead. Some sites signal a task's descendants too, so the command is none of ours.

imgbuild_shielded() {
    imgbuild_pipes=$(PATH=/usr/bin:/bin mktemp -d /.imgbuild-running/XXXXXX) &&
        PATH=/usr/bin:/bin mkfifo "$imgbuild_pipes/reports" "$imgbuild_pipes/lifeline" || exit
    # A shell's background command ignores these two, and only GNU env can undo that.
    # shellcheck disable=SC2016
    ! /usr/bin/env --default-signal=INT /bin/sh -c : 2>/dev/null || set -- /usr/bin/env --default-signal=INT,QUIT /bin/sh -c 'exec "$@"' sh "$@"
    exec 7<&0
    ( (
        exec 8>"$imgbuild_pipes/reports" 9<"$imgbuild_pipes/lifeline"
        "$@" <&7 7<&- 8>&- 9<&- &
        imgbuild_pid=$!
        (read -r _ <&9 || kill -KILL "$imgbuild_pid" 2>/dev/null) 8>&- &
        echo "$imgbuild_pid" >&8
        wait "$imgbuild_pid"
        echo "$?" >&8
    ) &)
    exec 8<"$imgbuild_pipes/reports" 9>"$imgbuild_pipes/lifeline"
    read -r imgbuild_pid <&8
    # shellcheck disable=SC2064
    for imgbuild_name in HUP INT QUIT USR1 USR2 ALRM XCPU; do trap "imgbuild_again=yes; kill -$imgbuild_name $imgbuild_pid" "$imgbuild_name"; done
    trap 'imgbuild_again=yes; kill "-$imgbuild_shield" "$imgbuild_pid"' TERM
    until imgbuild_again='' && read -r imgbuild_value <&8; do [ -n "$imgbuild_again" ] || exit 137; done
    echo >&9
    exit "$imgbuild_value"
}
