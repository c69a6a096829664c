# shellcheck shell=bash

# with_numbers PATTERN LETTER=VALUE...: prints a path with each %LETTER replaced, as sbatch does in the name of a log.
with_numbers() {
    local rest=$1 pair value
    shift
    while [[ $rest =~ %([0-9]*)(.) ]]; do
        value=${BASH_REMATCH[0]}
        printf %s "${rest%%"$value"*}"
        rest=${rest#*"$value"}
        for pair in %=% "$@"; do
            [[ ${pair%%=*} != "${BASH_REMATCH[2]}" ]] || value=${pair#*=}
        done
        if [[ $value == *[!0-9]* || $value == 0?* ]]; then printf %s "$value"; else printf "%0${BASH_REMATCH[1]}d" "$value"; fi
    done
    printf %s "$rest"
}
