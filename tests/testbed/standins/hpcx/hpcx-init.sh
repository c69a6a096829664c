#!/bin/bash
# Stands in for HPC-X's script: for bash alone, not safe under `set -u`, and it does nothing until hpcx_load.
export HPCX_DIR=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
function hpcx_load() {
    export OPAL_PREFIX=$HPCX_DIR/ompi PMIX_INSTALL_PREFIX=$HPCX_DIR/ompi
    export PATH=$OPAL_PREFIX/bin:$PATH LD_LIBRARY_PATH=$OPAL_PREFIX/lib:$HPCX_DIR/ucx/lib:$LD_LIBRARY_PATH
}
