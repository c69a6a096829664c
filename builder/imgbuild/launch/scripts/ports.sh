# shellcheck shell=bash

# Prints KIND:DEVICE for each kind of fast network of which this node has an active port.
active_ports() {
    local device port kind
    local -A found
    for device in /sys/class/cxi/cxi*; do
        [[ ! -e $device || $(cat "$device"/device/net/*/operstate 2>/dev/null) == down ]] || : "${found[Slingshot]:=${device##*/}}"
    done
    for port in /sys/class/infiniband/*/ports/*; do
        [[ $(cat "$port/state" 2>/dev/null) == *ACTIVE* ]] || continue
        device=${port%/ports/*} kind=InfiniBand
        [[ $(cat "$port/link_layer" 2>/dev/null) != Ethernet ]] || kind=RoCE
        [[ $(readlink "$device/device/driver") != */efa && ${device##*/} != efa* && $(cat "$port/link_layer" 2>/dev/null) != Un* ]] || kind=EFA
        : "${found[$kind]:=${device##*/}}"
    done
    for kind in Slingshot EFA InfiniBand RoCE; do [[ -z ${found[$kind]-} ]] || printf '%s ' "$kind:${found[$kind]}"; done
}
