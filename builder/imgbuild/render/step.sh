#!/bin/sh
# Carries out one step of an imgbuild recipe. Dockerfiles and definition files both call this
# script, which is why they mean the same thing.
#
#   step [--in FOLDER] [--as USER] KIND ARGUMENT...
#
# Variables here start with "_", so that they overwrite nothing that the image exports.
set -eu
umask 022
_path=${PATH-}
PATH=/usr/sbin:/usr/bin:/sbin:/bin:$_path

fail() {
    printf 'imgbuild: %s\n' "$1" >&2
    exit 1
}

has() { command -v "$1" >/dev/null 2>&1; }

# Sets _uid, _gid and _home from NAME, UID or either with :GROUP, as Docker reads them.
look_up_user() {
    _uid=${1%%:*} _gid=0 _home=/ _name=
    if [ -r /etc/passwd ]; then
        while IFS=: read -r _n _ _u _g _ _h _; do
            if [ "$_n" = "$_uid" ] || [ "$_u" = "$_uid" ]; then
                _name=$_n _uid=$_u _gid=$_g _home=$_h
                break
            fi
        done </etc/passwd
    fi
    case $_uid in *[!0-9]*) fail "the image has no user \"$_uid\"; add it in an earlier run step" ;; esac
    case $1 in *:*) _gid=${1#*:} _name= ;; esac
    case $_gid in *[!0-9]*) _gid=$(grep "^$_gid:" /etc/group | cut -d: -f3) ;; esac
    [ -n "$_gid" ] || fail "the image has no group \"${1#*:}\"; add it in an earlier run step"
}

# Replaces this process by the command, run as that user.
become() {
    look_up_user "$1"
    shift
    case ${HOME:-/root} in /root | /) export HOME="$_home" ;; esac
    set -- "$(command -v env)" PATH="$_path" "$@"
    if [ "$_uid:$_gid" = "$(id -u):$(id -g)" ]; then
        exec "$@"
    elif setpriv --help 2>&1 | grep -q -e --reuid; then
        _groups=--clear-groups
        [ -z "$_name" ] || _groups=--init-groups
        exec setpriv --reuid "$_uid" --regid "$_gid" "$_groups" "$@"
    elif [ -n "$_name" ] && has su; then
        # shellcheck disable=SC2016
        exec su -p -s /bin/sh -c 'exec "$0" "$@"' -- "$_name" "$@"
    fi
    fail "cannot become the user $_uid: the image has neither setpriv nor su"
}

# `imgbuild build` lends the host's proxy, certificates and mirrors to one step at a time, as a
# secret. Whatever is made of them here is gone again before the step ends.
borrow_host_settings() {
    [ -r /run/secrets/imgbuild-host ] || return 0
    _certificates='' _apt_conf='' _apt_mirrors=''
    # shellcheck source=/dev/null
    . /run/secrets/imgbuild-host
    _scratch=$(mktemp -d /tmp/.imgbuild.XXXXXX)
    trap return_host_settings EXIT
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
    printf '%s\n' "$_apt_conf" >"$_scratch/apt.conf"
    export APT_CONFIG="${APT_CONFIG-$_scratch/apt.conf}"
    [ -z "$_apt_mirrors" ] || edit_apt_sources "$_apt_mirrors"
}

return_host_settings() {
    # Each mirror's line follows its original, which was turned into a comment.
    [ -z "$_apt_mirrors" ] || edit_apt_sources '/^#imgbuild /{N;s/^#imgbuild //;s/\n.*//;}'
    rm -rf "$_scratch"
}

edit_apt_sources() {
    for _file in /etc/apt/sources.list /etc/apt/sources.list.d/*; do
        if [ -f "$_file" ] && [ -w "$_file" ]; then
            _text=$(sed -E "$1" "$_file" && echo .)
            [ "$_text" = "$(cat "$_file" && echo .)" ] || printf %s "${_text%.}" >"$_file"
        fi
    done
}

# packages NAME... [--MANAGER NAME...]...
packages() {
    for _manager in apt-get dnf microdnf yum apk zypper ''; do
        ! has "$_manager" || break
    done
    case $_manager in
        '') fail "cannot install packages: the base has none of apt, dnf, apk and zypper" ;;
        apt-get) _family=apt ;;
        microdnf | yum) _family=dnf ;;
        *) _family=$_manager ;;
    esac
    _wanted=yes _fits=
    for _word; do
        shift
        case $_word in
            "--$_family") _wanted=yes _fits=yes ;;
            --*) _wanted= ;;
            *) [ -z "$_wanted" ] || { _fits=yes && set -- "$@" "$_word"; } ;;
        esac
    done
    [ -n "$_fits" ] || fail "the base uses $_family, and this step names no packages for it"
    [ "$#" -gt 0 ] || return 0
    case $_family in
        apt)
            apt-get update
            DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "$@"
            apt-get clean
            rm -rf /var/lib/apt/lists/*
            ;;
        dnf)
            "$_manager" install -y --setopt=install_weak_deps=0 "$@"
            "$_manager" clean all
            ;;
        apk) apk add --no-cache "$@" ;;
        zypper)
            zypper --non-interactive install --no-recommends "$@"
            zypper clean --all
            ;;
    esac
}

# fetch URL SHA256 [STRIP]: leaves the file, or with STRIP what it holds, at /.imgbuild/fetched.
fetch() {
    _file=/.imgbuild/download
    if [ ! -f "$_file" ]; then
        has curl || packages curl ca-certificates
        curl --fail --location --globoff --silent --show-error --retry 3 --output "$_file" "$1"
    fi
    _sum=$(sha256sum "$_file")
    [ "${_sum%% *}" = "$2" ] || fail "$1 has the sha256 ${_sum%% *}, not $2"
    if [ "$#" -eq 2 ]; then
        mv "$_file" /.imgbuild/fetched
        return
    fi
    mkdir /.imgbuild/fetched
    cd /.imgbuild/fetched
    unpack "$_file" || fail "cannot unpack $1: it is not a whole tar or zip archive"
    _left=$3
    while [ "$_left" -gt 0 ]; do
        mv /.imgbuild/fetched /.imgbuild/outer
        mkdir /.imgbuild/fetched
        for _top in /.imgbuild/outer/* /.imgbuild/outer/.[!.]*; do
            [ ! -d "$_top" ] || [ -L "$_top" ] || merge "$_top" /.imgbuild/fetched
        done
        cd /
        rm -rf /.imgbuild/outer
        _left=$((_left - 1))
    done
    [ -n "$(ls -A /.imgbuild/fetched)" ] || fail "nothing is left of $1 after strip: $3"
}

unpack() {
    case $(od -An -tx1 -N4 "$1" | tr -d ' ') in
        1f8b*) _tool=gzip ;;
        425a68*) _tool=bzip2 ;;
        fd377a58) _tool=xz ;;
        28b52ffd) _tool=zstd ;;
        504b*) _tool=unzip ;;
        *) _tool='cat' ;;
    esac
    has tar || packages tar
    case $_tool in
        xz) has xz || packages --apt xz-utils --dnf xz --apk xz --zypper xz ;;
        *) has "$_tool" || packages "$_tool" ;;
    esac
    case $_tool in
        cat) tar -xof "$1" ;;
        unzip) unzip -q "$1" ;;
        *) { "$_tool" -dc "$1" || : >"$1.broken"; } | tar -xof - && [ ! -e "$1.broken" ] ;;
    esac
}

# Moves what one folder holds into another, as COPY does: folders that exist keep their modes.
merge() (
    mkdir -p "$2"
    for _entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        [ -e "$_entry" ] || [ -L "$_entry" ] || continue
        _target=$2/${_entry##*/}
        if [ -d "$_entry" ] && [ ! -L "$_entry" ] && [ -d "$_target" ]; then
            merge "$_entry" "$_target"
        else
            rm -f "$_target"
            mv "$_entry" "$_target"
        fi
    done
)

# place SOURCE TARGET [MODE]: a definition file's COPY, from where %files left the source.
place() {
    [ "$#" -eq 2 ] || chmod -R "$3" "$1"
    if [ -d "$1" ]; then
        merge "$1" "$2"
    else
        mkdir -p "${2%/*}/"
        mv -f "$1" "$2"
    fi
}

# links PATH TARGET...: what a build context cannot carry. An empty TARGET makes a folder.
links() {
    while [ "$#" -gt 0 ]; do
        mkdir -p "${1%/*}/"
        if [ -z "$2" ]; then mkdir -p "$1"; else ln -sfn -- "$2" "$1"; fi
        shift 2
    done
}

# own OWNER PATH...
own() {
    look_up_user "$1"
    shift
    chown -hR "$_uid:$_gid" "$@"
}

# workdir PATH [OWNER]
workdir() {
    [ ! -d "$1" ] || return 0
    mkdir -p "$1"
    [ "$#" -eq 1 ] || { look_up_user "$2" && chown "$_uid:$_gid" "$1"; }
}

# make_command NAME TEXT [SHELL]: a real command that does what the alias NAME=TEXT would.
make_command() {
    _first=${2%%[!A-Za-z0-9_.+@/=-]*}
    case $2 in *[\;\&\|\(\<\>]* | *"$_newline"*) _start= ;; *) _start='exec ' ;; esac
    case $_first in *=*) _start=${_start:+exec env } ;; esac
    mkdir -p /opt/imgbuild/bin
    printf '#!%s\nimgbuild_first=%s\n. /.imgbuild/alias.sh\n%s%s "$@"\n' \
        "${3-/bin/sh}" "$_first" "$_start" "$2" >"/opt/imgbuild/bin/$1"
    chmod 755 "/opt/imgbuild/bin/$1"
}

# Sets _shell and _script. Each argument is one line.
prepare_script() {
    _script=$(printf '%s\n' "$@")
    _shell=$(command -v bash || echo /bin/sh)
}

_newline='
'
if [ "$1" = --in ]; then
    cd "$2"
    shift 2
fi
if [ "$1" = --as ]; then
    _user=$2
    shift 2
    become "$_user" "$0" "$@"
fi
_kind=$1
shift
case $_kind in
    packages | fetch)
        borrow_host_settings
        "$_kind" "$@"
        ;;
    run)
        borrow_host_settings
        prepare_script "$@"
        PATH=$_path "$_shell" -e -c "$_script"
        ;;
    check)
        _limit=$1
        shift
        prepare_script "$@"
        set -- "$(command -v env)" PATH="$_path" "$_shell" -e -c "$_script"
        ! has timeout || set -- timeout -s KILL "$_limit" "$@"
        "$@"
        ;;
    alias)
        _command=$1
        shift
        prepare_script "$@"
        make_command "$_command" "$_script"
        ;;
    bash-alias) make_command "$1" "$2" "$(command -v bash || echo /bin/sh)" ;;
    licence)
        env | grep -qx "$1=true" || fail "read this licence, and if you accept it, pass --build-arg $1=true: $2"
        ;;
    user) look_up_user "$1" ;;
    exec) PATH=$_path && exec "$@" ;;
    place | links | own | workdir) "$_kind" "$@" ;;
    *) fail "unknown step: $_kind" ;;
esac
