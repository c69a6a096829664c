# shellcheck shell=sh
# In a task of `verify --site`: what the GPU's driver and EGL see.
if [ "${SLURM_PROCID:-0}" = 0 ]; then
    { nvidia-smi -L || rocm-smi --showproductname | grep -i 'card series'; } 2>/dev/null | sed 's/^/imgbuild-gpu /'
    ! command -v gl-selftest >/dev/null || gl-selftest --any 2>&1 | sed 's/^/imgbuild-egl /'
fi
