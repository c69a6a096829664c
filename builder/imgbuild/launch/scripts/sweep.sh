# shellcheck shell=bash disable=SC2034
source ./launch.sh

# apply_sweep TASK: puts the task's values into the command, and sets job_swept. A value is never searched for names.
apply_sweep() {
    local task=$1 starts=() names='' name rest count at i
    local -A value_of
    job_swept=''
    for ((at = 0; at < ${#launch_sweep[@]}; at += 2 + 2 * launch_sweep[at + 1])); do starts=("$at" "${starts[@]}"); done
    for at in "${starts[@]}"; do
        name=${launch_sweep[at]} count=${launch_sweep[at + 1]}
        at=$((at + 2 + 2 * (task % count))) task=$((task / count))
        value_of[$name]=${launch_sweep[at]} names+=${names:+|}$name
        job_swept="\"$name\": ${launch_sweep[at + 1]}${job_swept:+, }$job_swept"
    done
    [[ -z $names ]] || for i in "${!launch_command[@]}"; do
        rest=${launch_command[i]} launch_command[i]=''
        while [[ $rest =~ \{($names)\} ]]; do
            launch_command[i]+=${rest%%"${BASH_REMATCH[0]}"*}${value_of[${BASH_REMATCH[1]}]}
            rest=${rest#*"${BASH_REMATCH[0]}"}
        done
        launch_command[i]+=$rest
    done
}
