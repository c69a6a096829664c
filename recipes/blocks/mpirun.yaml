description: Lets Open MPI's mpirun start ranks inside a container; openmpi and hpcx use it
once: true

steps:
  - env:
      # Docker and pyxis may make the user root, which mpirun refuses.
      OMPI_ALLOW_RUN_AS_ROOT: 1
      OMPI_ALLOW_RUN_AS_ROOT_CONFIRM: 1
      # Inside a Slurm job it would call srun, which the image does not have. Version 4 reads the first two.
      OMPI_MCA_plm: ^slurm
      OMPI_MCA_ras: ^slurm
      PRTE_MCA_plm: ^slurm
      PRTE_MCA_ras: ^slurm
