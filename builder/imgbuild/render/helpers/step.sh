# shellcheck shell=sh disable=SC2154
# Runs one step of `imgbuild build`, with the host's proxy, certificates and mirrors. It arrives in a build secret,
# after those settings, so neither it nor they are part of a layer or of a cache key.
#
#   step recipe LINE...   a recipe's script, in bash -e (or sh -e), with the image's PATH
#   step program LINE...  a recipe's script that only starts another interpreter, which no other shell must precede
#   step system LINE...    imgbuild's own commands, with the system's directories first on PATH
#
# Words of the form mounted=FILE may come first: those files are not the image's.
# Variables here start with "_", so that they overwrite nothing that the image exports.
set -eu
umask 022
_path=${PATH-}
PATH=/usr/sbin:/usr/bin:/sbin:/bin:$_path

_mounted='' _added=APT_CONFIG
while case $1 in mounted=*) ;; *) false ;; esac do _mounted="$_mounted ${1#*=} " && shift; done

# default NAME VALUE: sets one of the host's settings, unless the recipe has.
default() { eval "[ -n \"\${$1+set}\" ]" || { export "$1=$2" && _added="$_added|$1"; }; }
host_variables

_scratch=$(mktemp -d /tmp/.imgbuild.XXXXXX)
trap 'rm -rf "$_scratch"' EXIT
chmod 755 "$_scratch"
if [ -n "$_certificates" ]; then
    _bundle=$_scratch/certificates.pem
    printf '%s\n' "$_certificates" >"$_bundle"
    cat /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt >>"$_bundle" 2>/dev/null || :
    for _variable in SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE PIP_CERT CONDA_SSL_VERIFY \
        GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS; do
        default "$_variable" "$_bundle"
    done
    _apt_conf="$_apt_conf Acquire::https::CaInfo \"$_bundle\";"
fi
# In a sandbox that has one uid, apt cannot become its own user.
[ -z "${IMGBUILD_ONE_UID-}" ] || _apt_conf="$_apt_conf APT::Sandbox::User \"root\";"
if [ -n "$_apt_method" ] && [ -d /usr/lib/apt/methods ]; then
    for _scheme in http https; do
        printf '#!/bin/sh\n_scheme=%s\n%s\n' "$_scheme" "$_apt_method" >"$_scratch/$_scheme"
        chmod 755 "$_scratch/$_scheme"
        _apt_conf="$_apt_conf Dir::Bin::Methods::$_scheme \"$_scratch/$_scheme\";"
    done
fi
# A step needs no translated descriptions, and one that is cut short is thrown away, so dpkg need not wait for the disk.
[ "$1" != system ] || _apt_conf="$_apt_conf Acquire::Languages \"none\"; Dpkg::Options { \"--force-unsafe-io\"; };"
# What imgbuild.lock says that `run` steps have installed.
_locked=/.imgbuild/build/locked
[ ! -f "$_locked-apt" ] || [ "$1" = system ] || _apt_conf="$_apt_conf Dir::Etc::Preferences \"$_locked-apt\";"
if [ -f "$_locked-pip" ]; then
    export PIP_CONSTRAINT="${PIP_CONSTRAINT-} $_locked-pip"
    _added="$_added|PIP_CONSTRAINT"
    default UV_CONSTRAINT "$_locked-pip"
fi
printf '%s\n' "$_apt_conf" >"$_scratch/apt.conf"
[ ! -f "${APT_CONFIG-}" ] || cat "$APT_CONFIG" >>"$_scratch/apt.conf"
export APT_CONFIG="$_scratch/apt.conf"

# A base from imgbuild hides the packages in a mounted home. A step has none mounted, and may want `pip install --user`.
if [ "$1" != system ] && grep -qs '^imgbuild_value default PYTHONNOUSERSITE' /.imgbuild/values.sh; then unset PYTHONNOUSERSITE; fi

# holding TEXT: lists the files that the step has written and that hold one of the lines of TEXT.
holding() {
    [ -n "$1" ] || return 0
    printf '%s\n' "$1" >"$_scratch/patterns"
    if ! command -v find >/dev/null; then
        for _top in /* /.[!.]*; do
            case $_top in /dev | /proc | /sys | /run) continue ;; esac
            [ -L "$_top" ] || LC_ALL=C grep -rlsF -D skip --exclude-dir='.imgbuild.*' -f "$_scratch/patterns" "$_top" || :
        done
        return
    fi
    # Unlike the modification time, `cp -p` and tar cannot set this one. BusyBox lacks it.
    _newer=-cnewer
    find "$_scratch" -cnewer / >/dev/null 2>&1 || _newer=-newer
    LC_ALL=C find / -xdev \( -path /dev -o -path /proc -o -path /sys -o -path /run/secrets -o -path '/tmp/.imgbuild.*' \) \
        -prune -o -type f "$_newer" "$_scratch/start" -exec grep -lsF -f "$_scratch/patterns" {} + 2>/dev/null || :
}

# Prints each secret's longest line, which is the one least likely to be in another file by chance.
secret_lines() {
    for _file in /run/secrets/*; do
        if [ -f "$_file" ] && [ -r "$_file" ] && [ "$_file" != "$0" ]; then
            _longest=''
            while read -r _line || [ -n "$_line" ]; do
                [ "${#_line}" -le "${#_longest}" ] || _longest=$_line
            done <"$_file"
            [ "${#_longest}" -lt 8 ] || printf '%s\n' "$_longest"
        fi
    done
}

_secrets=''
[ "$1" = system ] || [ -z "$_has_secrets" ] || _secrets=$(secret_lines)
# A file's time is coarse, so the step's start is put a second earlier.
_start=$(($(date +%s) - 1))

_kind=$1
shift
_script=$(printf '%s\n' "$@")
# For `lock`, --locked and --no-cache. Only a script that asks gets it, so that no other sees more than under Docker.
case $_script in *IMGBUILD_CLEAN*) export IMGBUILD_CLEAN="$_is_clean" ;; esac
case $_kind in
    system) /bin/sh -e -c "$_script" ;;
    recipe) PATH=$_path "$(command -v bash || echo /bin/sh)" -e -c "$_script" ;;
    program) (set +u; unset OLDPWD SHLVL; PATH=$_path; eval "$_script") ;;
esac

[ "$_kind$_passwords" != system ] || exit 0
mkdir -p "$_scratch" 2>/dev/null && touch -d "@$_start" "$_scratch/start" 2>/dev/null || # The step may have emptied /tmp.
    [ -n "$_passwords$_secrets" ] || exit 0

# refuse TEXT WHAT
refuse() {
    _files=$(holding "$1" | while IFS= read -r _file; do case $_mounted in *" $_file "*) ;; *) echo "$_file" ;; esac done)
    [ -n "$_files" ] || return 0
    printf '%s\n' "$_files" | sed 20q >&2
    echo "imgbuild: these files would keep $2 in the image" >&2
    exit 1
}
refuse "$_secrets" 'a --secret'
refuse "$_passwords" "a password of the host's proxy or package index"

# A step that saves its variables, as `env >FILE` does, must not leave the host's settings in the image.
[ "$_kind" != system ] && command -v find >/dev/null || exit 0
LC_ALL=C find / -xdev -maxdepth 5 \( -path /proc -o -path /sys -o -path /dev -o -name 'lib*' -o -name share -o -name include \
    -o -name '*bin' -o -name '.imgbuild*' -o -name .git \) -type d -prune -o -type f -newer "$_scratch/start" -size -256k \
    -exec grep -lsF "$_scratch/" {} + 2>/dev/null | while IFS= read -r _file; do
    _ours="^(export |declare -x |typeset -x )?($_added|IMGBUILD_ONE_UID)="
    LC_ALL=C grep -Eq "$_ours" "$_file" || continue
    LC_ALL=C grep -Ev "$_ours" "$_file" >"$_scratch/kept" || :
    [ ! -w "$_file" ] || [ "$(tr -cd '\000' <"$_file" | wc -c)" -gt 0 ] || cat "$_scratch/kept" >"$_file"
done
