#!/bin/sh
# Prints what the image has, a line each. It runs after many a build, so it looks only where things usually are.
#
#   apt - NAME VERSION, pip PREFIX NAME VERSION, conda PREFIX NAME VERSION=BUILD
#   python PREFIX       each environment on PATH that has a Python, in PATH's order
#   mpi PREFIX KIND     each MPI library: MPICH or OpenMPI
_path=${PATH-}
PATH=/usr/bin:/bin

# shellcheck disable=SC2016
dpkg-query --show --showformat '${db:Status-Abbrev}apt - ${Package} ${Version}\n' 2>/dev/null | sed -n 's/^.i //p'

_seen=' '
IFS=:
# shellcheck disable=SC2086
for _bin in $_path /usr/bin /usr/local/bin /opt/*/bin /opt/mpi/*/bin; do
    _prefix=${_bin%/bin}
    case $_prefix in "$_bin" | '' | *[!A-Za-z0-9/._+-]*) continue ;; esac
    case $_seen in *" $_prefix "*) continue ;; esac
    _seen="$_seen$_prefix "
    case :$_path: in *:"$_bin":*) [ ! -x "$_bin/python3" ] || echo "python $_prefix" ;; esac
    for _found in "$_prefix"/lib/python3*/*-packages/*.dist-info; do
        # Debian's and conda's own are listed already, and the project's has a direct_url.json.
        _installer='' _name=${_found##*/}
        _name=${_name%.dist-info}
        [ -f "$_found/direct_url.json" ] || read -r _installer <"$_found/INSTALLER"
        case $_installer in pip | uv) echo "pip $_prefix ${_name%%-*} ${_name#*-}" ;; esac
    done 2>/dev/null
    for _found in "$_prefix"/conda-meta/*-*-*.json; do
        _name=${_found##*/} _name=${_name%.json}
        _release=${_name%-*}
        [ ! -f "$_found" ] || echo "conda $_prefix ${_release%-*} ${_release##*-}=${_name##*-}"
    done
    for _found in "$_prefix"/lib/libmpi*.so.?? "$_prefix"/lib/*-linux-gnu/libmpi*.so.??; do
        case ${_found##*/} in
            libmpich.so.12 | libmpi.so.12) echo "mpi $_prefix MPICH" ;;
            libmpi.so.[24]0) echo "mpi $_prefix OpenMPI" ;;
        esac
    done
done
exit 0
