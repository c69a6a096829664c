# shellcheck shell=sh disable=SC2154
# Part of bake.sh and survey.sh: runs start-up files or an entrypoint, whatever they may do, and keeps what they set.

_workdir=. # Where an entrypoint starts.
_limit=${IMGBUILD_CAPTURE_SECONDS:-30}

fail() {
    printf 'imgbuild: %s\n' "$1" >&2
    exit 1
}

start_work() {
    _work=$(mktemp -d /tmp/.imgbuild.XXXXXX)
    trap 'rm -rf "$_work"' EXIT
    chmod 755 "$_work"
}

# Sets _value to all of a file, trailing line breaks included. It is called too often to start a process.
read_value() {
    [ -f "$1" ] || return 1
    _value=
    while IFS= read -r _part; do _value=$_value$_part$_newline; done <"$1"
    _value=$_value$_part
}

without_apptainer_libs() {
    printf %s "$1" | sed 's|:*/\.singularity\.d/libs||g; s|^:||'
}

# Fills a directory with the image's environment, a file for each variable.
snapshot() {
    mkdir -m 777 "$1"
    as_user /bin/sh "$_here/snapshot.sh" "$1"
    if read_value "$1/LD_LIBRARY_PATH" && case $_value in '' | :* | */.singularity.d/libs*) ;; *) false ;; esac then
        rm "$1/LD_LIBRARY_PATH"
        _value=$(without_apptainer_libs "$_value")
        [ -z "$_value" ] || printf %s "$_value" >"$1/LD_LIBRARY_PATH"
    fi
}

# observe DIR HOME [ENTRYPOINT...]: reads $_files in a shell that has the entrypoint's environment.
observe() {
    _out=$1 _as_home=$2
    shift 2
    _elsewhere=
    [ "$_as_home" = "${_home:-/}" ] || _elsewhere=yes
    mkdir -m 777 "$_out" "$_out/env" "$_out/aliases" "$_out/programs"
    printf '%s\n' "$_files" >"$_out/files"
    if _shell=$(command -v bash); then _shell="$_shell --noprofile --norc -l"; else _shell=/bin/sh; fi
    # Only an interactive shell gets past the usual guard at the top of a .bashrc.
    if [ "$#" -eq 0 ]; then
        # shellcheck disable=SC2086
        set -- $_shell -i -c ". $_here/capture.sh"
    else
        # One word, which survives any quoting, and which a tool may take for its input or output without harm.
        printf '#!/bin/sh\nexport %s\n: >%s\ncommand exec %s -i -c ". %s"\n' \
            "imgbuild_capture=$_out imgbuild_here=$_here imgbuild_elsewhere=$_elsewhere" \
            "$_out/started" "$_shell" "$_here/capture.sh" >"$_out/command"
        chmod 555 "$_out/command"
        _patience=$((_limit / 3 + 1)) _is_tool=
        if is_wrapper "$@"; then
            _patience=$((_limit * 5 / 6))
        elif [ -n "${_in_a_hurry-}" ]; then
            _patience=2 _is_tool=yes
        fi
        if read_value "$_work/first/end"; then case $_value in exit*) ;; *) _is_tool=yes ;; esac fi
        set -- imgbuild_patience="$_patience" imgbuild_is_tool="$_is_tool" /bin/sh "$_here/watch.sh" "$@" "$_out/command"
    fi
    set -- "$(command -v env)" HOME="$_as_home" HISTFILE=/dev/null imgbuild_capture="$_out" imgbuild_here="$_here" \
        imgbuild_elsewhere="$_elsewhere" "$@"
    # shellcheck disable=SC2016
    set -- /bin/sh -c 'echo "$$" >"$0/pid" && exec "$@"' "$_out" "$@"
    # With a session of its own it cannot wait for a terminal, and what it leaves running can be ended.
    if _program=$(command -v setsid); then set -- "$_program" "$@"; fi
    if _program=$(command -v timeout); then set -- "$_program" -s KILL "$_limit" "$@"; fi
    _status=0
    (cd "$_workdir" 2>/dev/null || : && as_user "$@") </dev/null >"$_out/log" 2>&1 || _status=$?
    ! read_value "$_out/pid" || kill -KILL "-$((_value))" 2>/dev/null || :
    [ -f "$_out/env/.done" ]
}

explain_failure() {
    tail -n 10 "$1/log" | grep -v -e 'job control' -e 'terminal process group' -e '^Killed' >&2 || :
    _what="ended the shell, by exit or exec"
    [ "$_status" -ne 137 ] || _what="did not finish within $_limit seconds"
    if read_value "$1/reading"; then
        fail "cannot bake: ${_value%%"$_newline"*}, or a file that it reads, $_what. Mend it, name other files in bake.files, or set bake: false"
    elif read_value "$1/missing"; then
        fail "cannot bake: the image has no $_value that its user can read"
    fi
    shift
    fail "cannot bake the entrypoint ($*): it could not be watched. Use entrypoint: strip"
}
