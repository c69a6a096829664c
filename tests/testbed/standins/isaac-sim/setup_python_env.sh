# Stands in for Isaac Sim's: it appends to both paths, even if they are empty, and is not safe under `set -u`.
export LD_LIBRARY_PATH=$LD_LIBRARY_PATH:/isaac-sim/kit
export PYTHONPATH=$PYTHONPATH:/isaac-sim/python_packages:/isaac-sim/exts/archive/pip_prebundle
