#!/bin/sh
# trim.sh DIRECTORY...: removes from what a build stage has made all that is not of a kind that KEEP names.
set -eu

drops() { case " ${KEEP-} " in *" $1 "*) false ;; esac }

for top; do
    [ -d "$top" ] || continue
    if drops manuals; then
        find "$top" ! -type d \( -path '*/share/man/*' -o -path '*/share/info/*' -o -path '*/share/doc/*' \
            -o -path '*/share/gtk-doc/*' \) ! -ipath '*licen[cs]e*' ! -iname 'copy*' ! -iname 'notice*' -delete
    fi
    ! drops translations || find "$top" -type f -path '*/locale/*' -name '*.mo' -delete
    # A compiler that stays in the image needs some of these for every link.
    ! drops static || find "$top" ! -type d -name 'lib*.a' ! -path '*/gcc/*' ! -path '*/sysroot/*' ! -name 'libcuda*' -delete
    # conda-forge's programs and libraries come with their debugging symbols.
    if drops symbols && [ -d "$top/conda-meta" ]; then
        command -v strip >/dev/null || { apt-get update && apt-get install -y --no-install-recommends binutils; } || :
        find "$top/bin" "$top/lib" -maxdepth 1 -type f -size +500k -exec strip --strip-unneeded {} + 2>/dev/null || :
    fi
done
