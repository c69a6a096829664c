# shellcheck shell=sh
# `module`, for scripts too. It sets itself up at its first call, so that until then every shell has one environment.
module() {
    # shellcheck source=/dev/null
    if [ -n "${BASH_VERSION-}" ]; then . /usr/share/[Mm]odules/init/bash; else . /usr/share/[Mm]odules/init/sh; fi &&
        module "$@"
}
