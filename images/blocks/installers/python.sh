#!/bin/sh
# Makes /opt/imgbuild-tools/python, which runs the installers. It is the distribution's own, whatever is first on PATH,
# and a newer one than its default where that is too old.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH
tools=/opt/imgbuild-tools

find_python() {
    for python in /usr/bin/python3 /usr/bin/python3.1? /usr/bin/python3.[89]; do
        "$python" -Es -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null || continue
        "$python" -Es -c 'import pip' 2>/dev/null && return
        "$python" -Es -m venv "$tools/venv" >/dev/null 2>&1 && python=$tools/venv/bin/python && return
    done
    return 1
}

install_python() {
    if command -v zypper >/dev/null; then
        zypper --non-interactive install --no-recommends python311-pip
    elif command -v apk >/dev/null; then
        apk add --no-cache python3
    elif manager=$(command -v dnf || command -v microdnf); then
        "$manager" install -y python3.12-pip || "$manager" install -y python3.11-pip || "$manager" install -y python3-pip
    fi
}

if ! find_python && ! { install_python && find_python; }; then
    echo "This base's distribution has no Python 3.8 or later, which the installers need for themselves." >&2
    exit 1
fi
mkdir -p "$tools"
printf '#!/bin/sh\nexec %s -EsB "$@"\n' "$python" >"$tools/python"
chmod 755 "$tools/python"
