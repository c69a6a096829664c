#!/bin/sh
# bin/imgbuild of the archive. A symbolic link to it works too.
# With -I, neither PYTHONPATH nor the packages in ~/.local reach this Python.
exec "$(dirname "$(readlink -f "$0")")/../python/bin/python3" -I -m imgbuild "$@"
