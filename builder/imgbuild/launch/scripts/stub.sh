# shellcheck shell=bash
# Writes a shared library that has no code, and only makes the loader load others. Unlike LD_PRELOAD, it acts only on
# programs that ask for it. Unlike a link, it leaves each of those libraries its own $ORIGIN.

# little_endian SIZE NUMBER...: prints each number as that many bytes.
little_endian() {
    local number i byte
    for number in "${@:2}"; do
        for ((i = 0; i < $1; i++)); do printf -v byte '\\x%02x' $((number >> 8 * i & 255)) && printf %b "$byte"; done
    done
}

# stub_library MODEL NEEDED...: prints one for the same 64-bit processor as the library MODEL.
stub_library() {
    local LC_ALL=C name symbols=232 dynamic=256 entries=() strings=1 size
    for name in "${@:2}"; do entries+=(1 "$strings") strings=$((strings + ${#name} + 1)); done # DT_NEEDED
    size=$((8 * ${#entries[@]} + 80))
    entries+=(5 $((dynamic + size)) 6 "$symbols" 10 "$strings" 11 24 0 0) # DT_STRTAB, DT_SYMTAB, their sizes, DT_NULL
    local end=$((dynamic + size + strings))
    head -c 24 -- "$1" || return
    little_endian 8 0 64 0 && head -c 52 -- "$1" | tail -c 4 && little_endian 2 64 56 3 64 0 0      # The rest of the header
    little_endian 4 1 6 && little_endian 8 0 0 0 "$end" "$end" 65536                                # PT_LOAD
    little_endian 4 2 6 && little_endian 8 "$dynamic" "$dynamic" "$dynamic" "$size" "$size" 8       # PT_DYNAMIC
    little_endian 4 $((0x6474e551)) 6 && little_endian 8 0 0 0 0 0 16                               # PT_GNU_STACK
    little_endian 8 0 0 0 "${entries[@]}"                                                           # After the null symbol
    printf '%s\0' '' "${@:2}"
}
