# shellcheck shell=bash disable=SC2034
# The two values that a job's functions read. The scheduler's script completes them, and nothing else writes to them.

# The Launch, which launch/script.py writes at the top of the script.
declare launch_image        # A path, or whatever else the runtime knows the image by.
declare launch_is_file      # Not empty if that is a path.
declare launch_immutable    # Not empty if the name is made from the image's digest.
declare launch_offset       # Where that file's squashfs starts. Empty for 0.
declare launch_top          # A squashfs that goes over it, if it is only the lower part,
declare launch_top_id       # and the ID of the image that the two make up.
declare launch_by_digest    # What a name in a registry stood for when the script was written.
declare launch_mpi          # The value for srun's --mpi.
declare launch_host_mpi     # The prefix of the site's MPI, or "auto".
declare launch_allow_tcp
declare launch_is_interactive
declare launch_required_id  # If not empty, an image with another ID does not start.
declare launch_token        # Tells this job from another with the same number.
declare launch_workdir      # Empty for the job's own directory.
declare launch_project      # A directory that is copied into the job's own.
declare launch_subdirectory # Where in the working directory the command starts.
declare launch_results      # With % patterns. Empty for job-N in launch_parent.
declare launch_parent
declare launch_home        # Empty for home/ in the job's own directory.
declare launch_home_inside # Empty for the same path as outside.
declare launch_home_is_own # Not empty unless the user has named it. Then it starts with the image's settings.
declare launch_stage
declare launch_stage_inside # Where in the working directory the staged data appears too.
declare launch_caches       # The name of the archive for --keep-caches.
declare launch_kept         # Holds copies of the writable directories already, which outlast the command.
declare launch_per_user     # Not empty if the image keeps caches in /tmp/imgbuild-UID.
declare launch_sets_capabilities # Not empty if the image sets NVIDIA_DRIVER_CAPABILITIES.
declare launch_uid          # The user inside the container, if that is another than outside.
declare launch_accounts     # The image's /etc/passwd.
declare launch_is_job       # Not empty under a scheduler, where the command gets the host's variables.
declare launch_is_plugin    # Not empty if srun itself starts the container.
declare launch_record       # The directory of a submitted job's record.
declare launch_downloads    # Mounted as ~/.cache.
declare launch_resume       # How often the job may be queued again,
declare launch_resume_signal # after the command has got this signal.
declare -a launch_sweep     # For each swept name: the name, its count, and each value as text and as JSON.
declare launch_start        # The text of start.sh.
declare launch_seed         # The text of seed.sh.
declare -a launch_command launch_setup
declare -a launch_removed   # The paths that the top deletes.
declare -a launch_runtime   # Words for the runtime's script.
declare -a launch_binds     # SOURCE TARGET MODE, for each.
declare -a launch_writable  # The image's directories that are mounted from a copy.
declare -a launch_occupied  # The top-level directories in which the image has files.
declare -a launch_libraries # The real paths of its MPI's libraries and of NCCL, as far as they are known.
declare -a launch_software  # What it has in /opt.
declare -a launch_context   # NAME=VALUE, which a command on this machine gets without --env.
declare -a launch_values    # NAME=VALUE.
declare -a launch_inherited # Names, whose values come from the job's environment,
declare -a launch_fallbacks # or else from these NAME=VALUE.
declare -a launch_lower_case # NAME=VALUE, which setup.sh has taken out of that environment.

# What the scheduler's script and plan_job add, once the job has its number.
declare job_name job_id   # job-N, and the same with the token.
declare job_results       # Mounted as /final_log.
declare job_own           # The directory that no other job uses. Empty if none is needed.
declare job_workdir job_workdir_inside job_home job_home_inside
declare job_caches        # The path of the archive.
declare job_work          # Has the same path on every node, and only small files and links.
declare job_first_node    # Its name or address, in a job of several tasks.
declare job_reach         # Who gets the scheduler's signals: the "task", its "descendants" too, or its whole "cgroup".
declare job_swept         # This task's values, as the members of a JSON object.
declare job_signals       # Those that the script has got, each after a space.
declare job_has_peers     # Not empty if it has several nodes.
declare job_mpi           # The value for srun's --mpi.
declare -a job_mounts     # SOURCE TARGET MODE, parents first. A mode that ends in ? may lack its source.
declare -a job_values     # NAME=VALUE, for all that --env names.
declare -a job_dropped    # The host's variables that the command does not get.

# What plan_host_mpi finds. Apart from the first and the mounts' sources, each path is the container's.
declare job_mpi_library job_mpi_family
declare -a job_mpi_mounts job_mpi_values
declare -a job_mpi_parts   # The name of each of the MPI's libraries, and what its stub loads. The main one is first.
declare -a job_mpi_core    # What every stub loads too.
declare -a job_mpi_plugins job_mpi_providers
declare -a job_mpi_links   # A name below /job_mpi and its target, for each.

say() { printf 'job: %s\n' "$*" >&2; }
