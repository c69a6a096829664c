# shellcheck shell=sh
# seed.sh DIRECTORY...: runs in the container, and copies what the image has in each to the same path under /.imgbuild-seed.
# Files that are there already stay. A copy is the user's, and writable; what only its owner may read is left out.
PATH=/usr/bin:/bin:$PATH
for directory; do
    for entry in "$directory"/* "$directory"/.[!.]* "$directory"/..?*; do
        [ -e "$entry" ] || [ -L "$entry" ] || continue
        cp -RPpn "$entry" "/.imgbuild-seed$directory/" 2>/dev/null
    done
    chmod -R u+rwX "/.imgbuild-seed$directory" || exit
done
