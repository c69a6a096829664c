# shellcheck shell=bash

# Prints KIND:DEVICE for each kind of fast network of which this node has an active port.
active_ports() {
    local device port kind
    local -A device_of
    for device in /sys/class/cxi/cxi*; do
        [[ ! -e $device || $(cat "$device"/device/net/*/operstate 2>/dev/null) == down ]] || : "${device_of[Slingshot]:=${device##*/}}"
    done
    for port in /sys/class/infiniband/*/ports/*; do
        [[ $(cat "$port/state" 2>/dev/null) == *ACTIVE* ]] || continue
        device=${port%/ports/*} kind=InfiniBand
        [[ $(cat "$port/link_layer" 2>/dev/null) != Ethernet ]] || kind=RoCE
        [[ $(readlink "$device/device/driver") != */efa && ${device##*/} != efa* && $(cat "$port/link_layer" 2>/dev/null) != Un* ]] || kind=EFA
        : "${device_of[$kind]:=${device##*/}}"
    done
    for kind in Slingshot EFA InfiniBand RoCE; do [[ -z ${device_of[$kind]-} ]] || printf '%s ' "$kind:${device_of[$kind]}"; done
}
