#!/bin/sh
# needed-libraries.sh DIRECTORY SCRIPT
# A package for the build alone brings its libraries along, and the image may then lack them. So write a SCRIPT that
# names each system library that the files in DIRECTORY load and that is missing where it runs, with its package.
set -eu
script=$2 in_image=${2#/staged}
mkdir -p "${script%/*}"

libraries=$(
    find "$1" -type f \( -name '*.so*' -o -perm -u+x \) -exec ldd {} + 2>/dev/null |
        sed -n 's|.* => \(\(/usr\)\{0,1\}/lib[^ ]*\) (.*|\1|p' | sort -u
)
lines=$(
    [ ! -f "$in_image" ] || grep '^need ' "$in_image" || :
    for library in $libraries; do
        package=$(dpkg-query --search "$(readlink -f "$library")" "$library" 2>/dev/null | sed -n '1s/[:,].*//p')
        echo "need $library ${package:-its-package}"
    done
)
cat >"$script" <<END
status=0
need() { [ -e "\$1" ] || { echo "The image lacks \${1##*/}. Add the step: packages: [\$2]" && status=1; }; }
$(echo "$lines" | sort -u)
exit "\$status"
END
