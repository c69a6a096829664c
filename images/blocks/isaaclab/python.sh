#!/bin/bash
# Runs Isaac Lab's Python with the environment that /isaac-sim/python.sh sets. That script keeps Python as its child,
# so a scheduler's signals never arrive, and it turns every failure into exit status 1.
export VIRTUAL_ENV=/opt/isaaclab-venv
export PATH=$VIRTUAL_ENV/bin:$PATH
export ISAAC_PATH=/isaac-sim CARB_APP_PATH=/isaac-sim/kit EXP_PATH=/isaac-sim/apps RESOURCE_NAME=IsaacSim

# Isaac Sim appends the packages that it bundles, among them an older PyTorch. Isaac Lab's must come before those.
packages=("$VIRTUAL_ENV"/lib/python3.*/site-packages)
export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}${packages[0]}
# shellcheck source=/dev/null
source /isaac-sim/setup_python_env.sh || exit
# An empty entry would stand for the working directory.
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH#:}
export LD_PRELOAD=/isaac-sim/kit/libcarb.so${LD_PRELOAD:+:$LD_PRELOAD}

exec "$VIRTUAL_ENV/bin/python" "$@"
