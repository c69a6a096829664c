description: What every MPI needs around it. The launchers, modules and InfiniBand's libraries; MPI blocks use it
once: true

steps:
  - packages:
      apt: [environment-modules, ibverbs-providers, ibverbs-utils, librdmacm1]
      dnf: [environment-modules, libibverbs, libibverbs-utils, librdmacm]
  - copy: {from: mpi/launchers/, to: /opt/launchers/}
  - copy: {from: mpi/module.sh, to: /etc/profile.d/modules.sh}
  - run: echo '. /etc/profile.d/modules.sh' >>/etc/bash.bashrc
  - env:
      BASH_ENV: /etc/profile.d/modules.sh
      MODULEPATH: {prepend: /opt/mpi/modulefiles}
      # In user namespaces, as under Apptainer, a rank may not open its sibling's /proc/PID/fd.
      UCX_POSIX_USE_PROC_LINK: n
      # The host's PMIx server keeps its shared memory and its munge socket where a container cannot see them.
      PMIX_MCA_gds: hash
      # Some sites' slurmd offers no authentication at all.
      PMIX_MCA_psec: native,none

checks:
  - command -v ibv_devinfo
