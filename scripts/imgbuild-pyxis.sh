#!/bin/bash -p
# The program for pyxis's importer=. It is installed beside imgbuild, as imgbuild-pyxis.
# With -p, bash reads neither BASH_ENV nor the job's functions.

# The job's variables would choose our Python's libraries.
unset "${!PYTHON@}" LD_PRELOAD LD_LIBRARY_PATH VIRTUAL_ENV CONDA_PREFIX
export PYTHONNOUSERSITE=1

# enroot's own settings apply here too. It ignores lines that start with IMGBUILD_, which beat the job's variables.
enroot=$(command -v enroot)
config=$(sed -n 's/^config::init "\(.*\)"$/\1/p' "${enroot:-/dev/null}")
for file in "${config:=/etc/enroot/enroot.conf}" "$config".d/*.conf; do
    [[ -f $file ]] || continue
    while IFS=$' \t=' read -r name value || [[ -n $name ]]; do
        case $name in
            IMGBUILD_*) ;;
            ENROOT_CONFIG_PATH | ENROOT_ALLOW_HTTP | SSL_CERT_DIR | SSL_CERT_FILE | all_proxy | no_proxy | http_proxy | https_proxy)
                [[ -z ${!name-} ]] || continue
                ;;
            *) continue ;;
        esac
        export "$name=$(eval echo "$value")"
    done <"$file"
done

exec "$(dirname "$(readlink -f "$0")")/imgbuild" pyxis "$@"
