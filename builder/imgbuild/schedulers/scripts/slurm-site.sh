# shellcheck shell=bash
# What a process in a Slurm job can find out about the site.

# first_node NODES: prints a name or an address under which the other nodes reach the first one.
first_node() {
    local name
    name=$(scontrol show hostnames "$1" | head -n 1)
    getent hosts "$name" >/dev/null || name=$(sinfo --noheader --nodes="$name" --format=%o | head -n 1)
    echo "$name"
}

# Prints the value for job_reach.
signal_reach() {
    if [[ $(scontrol show config) != *proctrack/cgroup* ]]; then
        echo descendants
    elif grep -qisE '^\s*SignalChildrenProcesses\s*=\s*(yes|true|on|1)' "${SLURM_CONF%/*}/cgroup.conf"; then
        echo cgroup
    else
        echo task
    fi
}
