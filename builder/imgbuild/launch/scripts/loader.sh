# shellcheck shell=sh
# Part of start.sh: what the checks before a command share.

# imgbuild_refuse TEXT: ends the task. The first on each node says why.
imgbuild_refuse() {
    if (set -C && : >/tmp/.imgbuild-refused) 2>/dev/null; then echo "job: $1" >&2; fi
    exit 1
}

for imgbuild_loader in /lib64/ld-linux-x86-64.so.2 /lib/ld-linux-aarch64.so.1 /lib64/ld64.so.2 ''; do
    [ ! -e "$imgbuild_loader" ] || break
done

# imgbuild_loads FILE [yes]: prints what the image's loader loads for a file, as ldd does. With yes, it binds every symbol.
imgbuild_loads() { LD_TRACE_LOADED_OBJECTS=1 LD_WARN=${2-} LD_BIND_NOW=${2-} "$imgbuild_loader" "$1" 2>&1; }
