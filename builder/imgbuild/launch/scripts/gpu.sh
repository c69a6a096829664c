# shellcheck shell=bash

# Prints the make of this machine's GPUs, for a job that has been given some.
gpu_make() {
    if [[ ! -e /dev/nvidiactl && (-e /dev/kfd || -n ${ROCR_VISIBLE_DEVICES-}) ]]; then echo amd; else echo nvidia; fi
}

# Prints it only if this user may use one.
usable_gpu() { [[ ! -r /dev/nvidiactl && ! -r /dev/kfd ]] || gpu_make; }
