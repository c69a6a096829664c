#!/bin/bash
# xvfb.sh COMMAND...: runs the command with an X server of its own. XVFB_SCREEN sets the size.
# xvfb-run would not do: ranks that start together choose the same display.
set -u
(($#)) || { echo "usage: ${0##*/} COMMAND..." >&2 && exit 2; }

# Given Kitware's --system-mpi, Debian's ParaView does nothing and exits with 0.
words=()
for word; do [[ $word == --system-mpi ]] || words+=("$word"); done

directory=$(mktemp -d) || exit
export XAUTHORITY=$directory/authority
touch "$XAUTHORITY"
cookie=$(mcookie)
xauth source - <<<"add :0 . $cookie"
# Without -noreset the server starts afresh whenever its last client leaves, and the next one aborts or hangs.
exec {told}< <(exec Xvfb -displayfd 1 -auth "$XAUTHORITY" -nolisten tcp -noreset \
    -screen 0 "${XVFB_SCREEN:-1920x1080x24}" 2>"$directory/log" </dev/null)
server=$!
trap 'kill "$server" 2>/dev/null; rm -rf "$directory"' EXIT
if ! read -r -u "$told" display; then
    echo "${0##*/}: the X server did not start" >&2
    cat "$directory/log" >&2
    exit 1
fi
xauth source - <<<"add :$display . $cookie"
DISPLAY=:$display "${words[@]}"
