# shellcheck shell=bash disable=SC2034
# A job's directories on shared storage: where they are, and what is done there before and after the command.
source ./launch.sh
source ./numbers.sh
source ./mounts.sh
source ./host-mpi.sh
source ./project.sh
source ./sweep.sh

# plan_job NAME WORK JOB ARRAY TASK: sets the job_ variables. The last three are %j, %A and %a; only an array has a TASK.
plan_job() {
    local name=$1 work=$2 job=$3 array=$4 task=$5 named=${launch_results//%%/}
    job_name=$name job_id=$name.$launch_token job_work=$work
    job_results=$(with_numbers "$launch_results" "j=$job" "A=$array" "a=${task:-0}")
    if [[ -z $launch_results ]]; then
        job_results=${launch_parent:-${SCRATCH:-$PWD}}/$name job_own=$job_results
    elif [[ $named =~ %[0-9]*[ja] || (-z $task && $named =~ %[0-9]*A) ]]; then
        job_own=$job_results
    else
        job_own=$job_results/$name
        [[ -z $task ]] || job_results=$job_own
    fi
    # Numbers repeat, and so do names such as seed-%a.
    if ! is_free "$job_own" "$job_id"; then
        job_own+=/$name
        [[ -n $launch_results ]] || job_results=$job_own
        until is_free "$job_own" "$job_id"; do job_own+=-again; done
    fi
    job_workdir=${launch_workdir:-$job_own} job_home=${launch_home:-$job_own/home}
    [[ $job_workdir != . ]] || job_workdir=$PWD
    [[ -z $launch_workdir || -z $launch_home ]] || job_own=''
    job_workdir_inside=$(place_for "$job_workdir" /workdir)
    job_home_inside=${launch_home_inside:-$(place_for "$job_home" /home/job)}
    job_caches=${launch_caches:+${SCRATCH:-${XDG_CACHE_HOME:-$HOME/.cache}}/imgbuild-caches/$launch_caches.tar}
    apply_sweep "${task:-0}"
    plan_values && plan_host_mpi && plan_mounts
}

# is_free DIRECTORY ID: whether it is that job's, or holds nothing.
is_free() {
    local marked
    read -r marked 2>/dev/null <"$1/.imgbuild-job"
    [[ $marked == "$2" || -z $(find "$1/." -mindepth 1 -maxdepth 1 ! -name .imgbuild-job -print -quit 2>/dev/null)$marked ]]
}

plan_values() {
    local name value
    job_values=()
    for name in "${launch_inherited[@]}"; do
        if printenv "$name" >/dev/null; then
            job_values+=("$name=${!name}")
            continue
        fi
        for value in "${launch_lower_case[@]}" "${launch_fallbacks[@]}"; do
            [[ $value != "$name="* ]] || { job_values+=("$value") && continue 2; }
        done
        say "--env $name: the job has no variable of that name"
        return 1
    done
    job_values+=("${launch_values[@]}")
}

open_job() {
    # The mark keeps a directory out of projects and images. One that is there already may be the user's own.
    [[ -d $job_results ]] || { mkdir -p -- "$job_results" && : >>"$job_results/.imgbuild-job"; } || return
    if [[ -n $job_own && ! -s $job_own/.imgbuild-job ]]; then
        mkdir -p -- "$job_own" && echo "$job_id" >"$job_own/.imgbuild-job" || return
    fi
    [[ -d $job_workdir ]] || { say "there is no working directory $job_workdir" && return 1; }
    [[ -z $launch_project ]] || copy_project "$launch_project" "$job_own" || return
    mkdir -p -- "$job_home" "$job_workdir/$launch_subdirectory" || return
    [[ -z $launch_downloads ]] || (umask 077 && mkdir -p -- "$launch_downloads") || return
    [[ -z $launch_record ]] || write_record >"${job_own:-$job_results}/.imgbuild-record.json" || return
    [[ -n $launch_home ]] || chmod 700 "$job_home"
}

write_record() { printf '{\n "job": "%s",\n "values": {%s},\n' "${job_name#job-}" "$job_swept" && tail -n +2 -- "$launch_record/record.json"; }

# Takes out of the job's own directory what open_job and the mounts have put there, unless the command has used it.
close_job() {
    [[ -n $job_own ]] || return 0
    [[ -z $launch_project ]] || note_deletions "$launch_project" "$job_own" || return 0
    remove_mount_points "$job_own" "${job_mounts[@]}"
    [[ -z $launch_project ]] || remove_project "$launch_project" "$job_own"
    rmdir -- "$job_own/home" 2>/dev/null
    return 0
}
