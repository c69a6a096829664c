"""Job scripts for Slurm and HTCondor, and entering running containers."""
