#!/bin/bash
# Stands in for Isaac Sim's launcher: Python is its child, gets no signal, and every failure becomes 1.
export ISAAC_PATH=/isaac-sim CARB_APP_PATH=/isaac-sim/kit EXP_PATH=/isaac-sim/apps
source /isaac-sim/setup_python_env.sh
LD_PRELOAD=/isaac-sim/kit/libcarb.so "${PYTHONEXE:-/isaac-sim/kit/python/bin/python3}" "$@" || exit 1
