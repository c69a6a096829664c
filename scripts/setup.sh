#!/usr/bin/env bash
# setup.sh image|check|dist|test: installs what that make target needs and this machine lacks.
set -euo pipefail
cd "$(dirname "$0")/.."

testbed=/opt/imgbuild-testbed
test_user=imgbuild-test
login_user=imgbuild-login
PATH=$PATH:/usr/sbin:/sbin
missing=()

as_root() {
    if [[ $EUID -eq 0 ]]; then "$@"; else sudo --preserve-env "$@"; fi
}

# need PROGRAM-OR-FILE PACKAGE...
need() {
    [[ $1 == /* && -e $1 ]] || command -v "$1" >/dev/null || missing+=("${@:2}")
}

apt_update() {
    [[ -n ${updated-} ]] || as_root apt-get update -qq
    updated=yes
}

install_missing() {
    [[ ${#missing[@]} -gt 0 ]] || return 0
    if ! command -v apt-get >/dev/null; then
        echo "Install these, under whatever names your system has for them, and try again: ${missing[*]}" >&2
        exit 1
    fi
    echo "Installing with apt-get, as root: ${missing[*]}"
    apt_update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
    missing=()
}

find_python() {
    for python in "${PYTHON:-python3}" python3.14 python3.13 python3.12 python3.11; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then return 0; fi
    done
    return 1
}

# python_environment [EXTRAS]
python_environment() {
    local stamp=.venv/installed${1-}
    [[ ! $stamp -nt pyproject.toml ]] || return 0
    if ! find_python || ! "$python" -c 'import ensurepip' 2>/dev/null; then missing+=(python3 python3-venv); fi
    install_missing
    find_python || { echo "imgbuild needs Python 3.11 or later; set PYTHON to one." >&2 && exit 1; }
    echo "Installing imgbuild${1-} and its Python libraries into .venv"
    [[ -x .venv/bin/pip ]] || "$python" -m venv .venv
    .venv/bin/pip install -qq --editable ".${1-}"
    touch "$stamp"
}

# All of it goes into .venv, so that `make check` needs no root.
check_tools() {
    python_environment '[dev]'
    [[ ! .venv/tools/installed -nt $0 ]] || return 0
    echo "Installing shellcheck, actionlint and squashfs-tools from conda-forge into .venv/tools"
    .venv/bin/python scripts/conda_install.py "$PWD/.venv/tools" 'shellcheck 0.11.*' actionlint squashfs-tools
    touch .venv/tools/installed
}

# What --bootstrap needs. mmdebstrap acts as root through subordinate ids, or else through fakechroot.
bootstrapper() {
    need newuidmap uidmap
    need fakechroot fakechroot
    need fakeroot fakeroot
    need mmdebstrap mmdebstrap
    need /usr/share/keyrings/debian-archive-keyring.gpg debian-archive-keyring
}

# A Docker daemon that has the containerd image store, and HTCondor, whose daemons conda-forge does not have.
# Their programs are pointed at their own release's libraries.
from_trixie() {
    local root=$testbed/trixie program libraries
    echo "Unpacking Debian trixie's Docker daemon and HTCondor into $root, as root"
    as_root rm -rf "$root" "$testbed/htcondor"
    as_root mmdebstrap --quiet --variant=extract --include=docker.io,containerd,runc,condor trixie "$root"
    libraries=$root/usr/lib/$(uname -m)-linux-gnu
    as_root mkdir "$root/programs"
    as_root mv "$root"/usr/{sbin/dockerd,sbin/runc,bin/containerd,bin/containerd-shim-runc-v2} "$root/programs/"
    for program in "$root"/programs/* "$root"/usr/{bin,sbin,libexec/condor}/condor_*; do
        patchelf --print-interpreter "$program" &>/dev/null || continue
        as_root patchelf --set-interpreter "$(echo "$libraries"/ld-linux-*)" "$program"
        as_root patchelf --force-rpath --set-rpath "$libraries:$root/usr/lib" "$program"
    done
    as_root ln -s trixie/usr "$testbed/htcondor"
}

# unpack_server PACKAGE: installing it would start a server that listens on every address.
unpack_server() {
    local directory
    echo "Unpacking Debian's $1 into $testbed/$1, as root"
    directory=$(mktemp -d)
    apt_update
    (cd "$directory" && apt-get download -qq "$1" 2>/dev/null && as_root dpkg-deb -x ./*.deb "$testbed/$1")
    rm -rf "$directory"
}

testbed() {
    bootstrapper
    # Without containers-storage, a user's buildah copies the whole image at every step.
    need buildah buildah containers-storage
    command -v crun >/dev/null || need runc runc
    need bindfs bindfs
    need mkfs.ext4 e2fsprogs
    need setfattr attr
    need dockerd docker.io
    need docker docker.io
    need podman podman
    need htpasswd apache2-utils
    need unsquashfs squashfs-tools
    need siftool siftool
    need skopeo skopeo
    need umoci umoci
    need getcap libcap2-bin
    need pgrep procps
    need openssl openssl
    need git git
    need gcc gcc libc6-dev
    need ip iproute2
    need slurmd slurm-wlm
    need munged munge
    # Slurm's PMIx plugin loads the library by the name that only this package has.
    need /usr/share/doc/libpmix-dev libpmix-dev
    need /usr/bin/time time
    need patchelf patchelf
    need rsync rsync
    need ssh openssh-client
    need /usr/share/doc/libwrap0 libwrap0
    need /usr/share/doc/busybox-static busybox-static
    install_missing

    if [[ ! -x $testbed/bin/apptainer || ! $testbed/installed -nt pyproject.toml ]]; then
        echo "Installing Apptainer, buildx and a Python that every user can read into $testbed, as root"
        as_root .venv/bin/python scripts/conda_install.py "$testbed" 'apptainer 1.4.*' docker-buildx 'python 3.12.*' pip
        as_root "$testbed/bin/python" -m pip install -qq --root-user-action ignore .
        as_root touch "$testbed/installed"
    fi
    if [[ ! -x $testbed/ci/bin/syft ]]; then
        echo "Installing syft into $testbed/ci, as root"
        as_root .venv/bin/python scripts/conda_install.py "$testbed/ci" syft
    fi
    if [[ ! -x $testbed/singularity/bin/singularity ]]; then
        echo "Installing SingularityCE into $testbed/singularity, as root"
        as_root .venv/bin/python scripts/conda_install.py "$testbed/singularity" singularityce
    fi
    [[ -x $testbed/docker-registry/usr/bin/docker-registry ]] || unpack_server docker-registry
    as_root ln -sf ../docker-registry/usr/bin/docker-registry "$testbed/bin/"
    [[ -x $testbed/openssh-server/usr/sbin/sshd ]] || unpack_server openssh-server
    id sshd >/dev/null 2>&1 || as_root useradd --system --no-create-home --shell /usr/sbin/nologin sshd
    [[ -x $testbed/htcondor/sbin/condor_master ]] || from_trixie
    if ! id "$test_user" >/dev/null 2>&1; then
        echo "Adding the user $test_user, whom the tests act as when they must not be root"
        as_root useradd --create-home --shell /bin/sh "$test_user"
    fi
    if ! id "$login_user" >/dev/null 2>&1; then
        echo "Adding the user $login_user, who has no subordinate ids"
        as_root useradd --no-create-home --shell /bin/sh -K SUB_UID_COUNT=0 -K SUB_GID_COUNT=0 "$login_user"
    fi
    [[ $EUID -eq 0 ]] || echo "The tests run under sudo: they start a Docker daemon of their own and mount images."
}

case ${1-} in
    image)
        bootstrapper
        install_missing
        python_environment
        ;;
    check) check_tools ;;
    dist) python_environment '[dev]' ;;
    test)
        check_tools
        testbed
        ;;
    *) echo "usage: $0 image|check|dist|test" >&2 && exit 2 ;;
esac
