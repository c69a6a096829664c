# shellcheck shell=sh disable=SC2154
# Read by the interactive shell that observe.sh starts. It is one compound command, so that no alias
# from a start-up file can change it, and no function, where `declare -x` would make local variables.
{
    set --
    if [ -n "${imgbuild_elsewhere-}" ]; then
        # Pretend to be another user, in a job on another machine, to show which values depend on that.
        export USER=somebody LOGNAME=somebody
        for imgbuild_name in SLURM_JOB_ID SLURM_JOBID SLURM_TMPDIR SLURM_PROCID SLURM_LOCALID SLURM_NTASKS \
            SLURM_CPUS_PER_TASK SLURM_ARRAY_TASK_ID SLURM_SUBMIT_DIR PBS_JOBID LSB_JOBID _CONDOR_SCRATCH_DIR; do
            export "$imgbuild_name=977"
        done
        # shellcheck disable=SC2317
        {
            whoami() { echo somebody; }
            nproc() { echo 977; }
            id() { case $* in -u) echo 977 ;; -un | -nu | '-u -n') whoami ;; *) command id "$@" ;; esac }
        }
    fi
    # shellcheck disable=SC3045
    ulimit -a >|"$imgbuild_capture/ulimit-before"
    umask >|"$imgbuild_capture/umask-before"
    while IFS= read -r imgbuild_next <&9; do
        imgbuild_name=${imgbuild_next#\?}
        case $imgbuild_name in '') continue ;; \~/*) imgbuild_name=$HOME${imgbuild_name#?} ;; esac
        if [ ! -r "$imgbuild_name" ]; then
            [ "${imgbuild_next#\?}" = "$imgbuild_next" ] || continue
            printf %s "$imgbuild_name" >|"$imgbuild_capture/missing"
            command -p rm -f "$imgbuild_capture/reading"
            exit 1
        fi
        # Without bash, a file that only bash can parse was never read by anything.
        [ -n "${BASH_VERSION-}" ] || /bin/sh -n "$imgbuild_name" || continue
        imgbuild_stack=$imgbuild_name
        printf %s "$imgbuild_stack" >|"$imgbuild_capture/reading"
        # shellcheck source=/dev/null
        . "$imgbuild_name" 9<&-
    done 9<"$imgbuild_capture/files"
    set +eu
    # shellcheck disable=SC3045
    ulimit -a >|"$imgbuild_capture/ulimit"
    umask >|"$imgbuild_capture/umask"
    umask 022

    alias | while IFS= read -r imgbuild_name; do
        imgbuild_name=${imgbuild_name#alias }
        imgbuild_name=${imgbuild_name%%=*}
        case $imgbuild_name in '' | [!A-Za-z0-9_]* | *[!A-Za-z0-9_.+@-]*) continue ;; esac
        imgbuild_text=$(alias "$imgbuild_name") || continue
        eval "imgbuild_text=${imgbuild_text#*=}"
        printf %s "$imgbuild_text" >|"$imgbuild_capture/aliases/$imgbuild_name"
        # Follow the first word through other aliases, to the program that would run.
        imgbuild_word=$imgbuild_name
        for _ in 1 2 3 4 5 6 7 8; do
            imgbuild_text=$(alias "$imgbuild_word" 2>/dev/null) || break
            eval "imgbuild_text=${imgbuild_text#*=}"
            while imgbuild_word=${imgbuild_text%%[ ;|&<>()]*} && [ "$imgbuild_word" != "$imgbuild_text" ]; do
                case $imgbuild_word in '' | *=*) imgbuild_text=${imgbuild_text#"$imgbuild_word"?} ;; *) break ;; esac
            done
        done
        (
            unalias -a
            case $imgbuild_word in *\`*) exit ;; esac
            eval "imgbuild_word=$imgbuild_word" && imgbuild_word=$(command -v "$imgbuild_word")
            case $imgbuild_word in
                /*) printf %s "$imgbuild_word" >|"$imgbuild_capture/programs/$imgbuild_name" ;;
            esac
        ) 2>/dev/null
    done
    # shellcheck disable=SC3044
    declare -F >|"$imgbuild_capture/functions" 2>/dev/null
    /bin/sh "$imgbuild_here/snapshot.sh" "$imgbuild_capture/env"
    trap - EXIT
}
