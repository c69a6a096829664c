#!/bin/sh
# needed-libraries.sh DIRECTORY SCRIPT
# A package for the build alone brings its libraries along, and the image may then lack them. So write a SCRIPT that
# names each system library that the files in DIRECTORY load and that is missing where it runs, with its package.
# /src/needed gets the same as lines of LIBRARY PACKAGE, for a block's `needs`.
set -eu
script=$2 in_image=${2#/staged}
mkdir -p "${script%/*}"

libraries=$(
    find "$1" -type f \( -name '*.so*' -o -perm -u+x \) -exec ldd {} + 2>/dev/null |
        sed -n 's|.* => \(\(/usr\)\{0,1\}/lib[^ ]*\) (.*|\1|p' | sort -u
)
package_of() {
    if [ -s /var/lib/dpkg/status ] && command -v apt-get >/dev/null; then
        dpkg-query --search "$@" | sed -n '1s/[:,].*//p'
    elif command -v rpm >/dev/null; then
        rpm --query --queryformat 'is %{NAME}\n' --file "$@" | sed -n '1s/^is //p'
    else
        apk info --quiet --who-owns "$1"
    fi 2>/dev/null
}

for library in $libraries; do
    real=$(readlink -f "$library")
    echo "$library $(package_of "$real" "${real#/usr}")"
done >/src/needed
lines=$(
    [ ! -f "$in_image" ] || grep '^need ' "$in_image" || :
    sed 's/ $/ its-package/; s/^/need /' /src/needed
)
cat >"$script" <<END
status=0
need() { [ -e "\$1" ] || { echo "The image lacks \${1##*/}. Add the step: packages: [\$2]" && status=1; }; }
$(echo "$lines" | sort -u)
exit "\$status"
END
