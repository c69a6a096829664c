# shellcheck shell=sh disable=SC2154
# Runs one step of `imgbuild build`, with the host's proxy, certificates and mirrors. It arrives in a build secret,
# after those settings, so neither it nor they are part of a layer or of a cache key.
#
#   step recipe LINE...   a recipe's script, in bash -e (or sh -e), with the image's PATH
#   step system LINE...   imgbuild's own commands, with the system's directories first on PATH
#
# Variables here start with "_", so that they overwrite nothing that the image exports.
set -eu
umask 022
_path=${PATH-}
PATH=/usr/sbin:/usr/bin:/sbin:/bin:$_path

edit_apt_sources() {
    for _file in /etc/apt/sources.list /etc/apt/sources.list.d/*; do
        if [ -f "$_file" ] && [ -w "$_file" ]; then
            _text=$(sed -E "$1" "$_file" && echo .)
            [ "$_text" = "$(cat "$_file" && echo .)" ] || printf %s "${_text%.}" >"$_file"
        fi
    done
}

clean_up() {
    # Each mirror's line follows its original, which was turned into a comment.
    [ -z "$_apt_mirrors" ] || edit_apt_sources '/^#imgbuild /{N;s/^#imgbuild //;s/\n.*//;}'
    rm -rf "$_scratch"
}

_scratch=$(mktemp -d /tmp/.imgbuild.XXXXXX)
trap clean_up EXIT
chmod 755 "$_scratch"
if [ -n "$_certificates" ]; then
    _bundle=$_scratch/certificates.pem
    printf '%s\n' "$_certificates" >"$_bundle"
    cat /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt >>"$_bundle" 2>/dev/null || :
    for _variable in SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE PIP_CERT CONDA_SSL_VERIFY \
        GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS; do
        eval "export $_variable=\"\${$_variable-\$_bundle}\""
    done
    _apt_conf="$_apt_conf Acquire::https::CaInfo \"$_bundle\";"
fi
# In a sandbox that has one uid, apt cannot become its own user.
[ -z "${IMGBUILD_ONE_UID-}" ] || _apt_conf="$_apt_conf APT::Sandbox::User \"root\";"
printf '%s\n' "$_apt_conf" >"$_scratch/apt.conf"
export APT_CONFIG="${APT_CONFIG-$_scratch/apt.conf}"
[ -z "$_apt_mirrors" ] || edit_apt_sources "$_apt_mirrors"

_shell=/bin/sh
if [ "$1" = recipe ]; then _shell=$(command -v bash || echo /bin/sh); else _path=$PATH; fi
shift
_script=$(printf '%s\n' "$@")
PATH=$_path "$_shell" -e -c "$_script"
