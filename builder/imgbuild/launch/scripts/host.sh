# shellcheck shell=bash
# The host's variables: which of them a job does not get, and which name something that must be mounted.

# is_below PATH DIRECTORY...: whether it is one of them, or inside one.
is_below() {
    local path=${1%/}/ directory
    shift
    for directory; do [[ $path != "${directory%/}"/* ]] || return 0; done
    return 1
}

# is_software PATH: whether this host has a program or a part of an installation there.
is_software() {
    local path=${1%/}
    [[ $path == /[!/]* && -e $path ]] || return
    case $path/ in
        /usr/* | /etc/* | /opt/* | /bin/* | /sbin/* | /lib/* | /lib64/* | /nix/* | /gnu/* | /snap/* | /cvmfs/* | /sw/*) ;;
        */apps/* | */software/* | */spack/* | */easybuild/* | */modulefiles/* | */site-packages/* | */.local/lib/*) ;;
        */bin/ | */lib/ | */lib64/ | */include/ | */man/ | */pkgconfig/ | *.so/ | *.jar/) ;;
        *) [[ -d $path/conda-meta || (-d $path/bin && (-d $path/lib || -d $path/lib64)) || ($path == */bin/* && -x $path) ]] ;;
    esac
}

# is_fabric_file NAME VALUE: whether it names a file of settings for the network, which the site may keep anywhere.
is_fabric_file() {
    [[ $1 =~ ^([NR]CCL|UC[XC]|FI|OFI|OMPI_MCA|I_MPI|MPICH|MV2|PSM[23]?|HCOLL|SHARP|NVSHMEM)_ ]] &&
        [[ $2 == /* && -f $2 && ! -x $2 && $2 != *.so && $2 != *.so.* ]]
}

# host_variables MOUNTED...: prints a line for each variable, with one of these and its name:
#   passed     the job gets it
#   software   it does not, and its log says so
#   session    it does not, and nobody would miss it
# The scheduler's and the runtimes' own have no line.
host_variables() {
    local name kind entry entries
    for name in $(compgen -e); do
        kind=software
        case $name in
            PATH | HOME | PWD | OLDPWD | TMPDIR | _ | LD_LIBRARY_PATH | XDG_CONFIG_HOME | XDG_DATA_HOME | XDG_STATE_HOME | \
                XDG_RUNTIME_DIR | SLURM* | SRUN_* | SBATCH_* | _CONDOR_* | PMI* | APPTAINER* | SINGULARITY* | ENROOT_* | \
                PYXIS_* | IMGBUILD_*) continue ;;
            # Credentials are no software, wherever they are.
            SCRATCH | KRB5* | X509_*) kind=passed ;;
            # The locale, which the image may not have, and the login shell's own.
            LANG | LANGUAGE | LC_* | LOCPATH | NLSPATH | GCONV_PATH | SHELL | MAIL | MANPATH | INFOPATH | XDG_*_DIRS) kind=session ;;
            # What module systems and package managers have loaded.
            MODULEPATH* | MODULES* | LOADEDMODULES* | _LMFILES_* | LMOD_* | __LMOD_* | __MODULES_* | _ModuleTable* | \
                EBROOT* | EBVERSION* | EBDEVEL* | SPACK_* | CONDA_* | _CONDA_* | _CE_* | MAMBA_* | BASH_ENV) kind=session ;;
            # Compilers, and their options.
            CC | CXX | CPP | FC | F77 | F90 | LD | AR | AS | NM | RANLIB | MPICC | MPICXX | MPIFC | CUDACXX | CUDAHOSTCXX | \
                CFLAGS | CXXFLAGS | CPPFLAGS | FFLAGS | FCFLAGS | LDFLAGS | OMPI_CC | OMPI_CXX | OMPI_FC | MPICH_CC | \
                MPICH_CXX | MPICH_FC | CPATH | *_INCLUDE_PATH | *LIBRARY_PATH | CMAKE_*_PATH | PKG_CONFIG_*) ;;
            # Where a language finds itself, its packages and its start-up files.
            PYTHON*PATH | PYTHONHOME | PYTHONUSERBASE | PYTHONSTARTUP | VIRTUAL_ENV* | PYENV_* | PERL*LIB | PERL5OPT | \
                PERL_M[BM]_OPT | PERL_LOCAL_LIB_ROOT | R_HOME | R_LIBS* | R_ENVIRON* | R_PROFILE* | JAVA_HOME | CLASSPATH | \
                JULIA_*PATH | GEM_* | RUBYLIB | NODE_PATH | NVM_* | GOROOT | GOPATH | CARGO_HOME | RUSTUP_HOME | LUA_*PATH | \
                TCLLIBPATH | MATLABPATH | *_PLUGIN_PATH | CUDA_HOME | CUDA_PATH | OPAL_PREFIX | LD_PRELOAD | LD_AUDIT | \
                JRE_HOME | JDK_HOME) ;;
            # The host's certificate authorities.
            SSL_CERT_* | *_CA_BUNDLE | *_CA_CERTS | *_CAINFO | *_CAPATH | *_SSL_CERT_FILE) ;;
            *)
                kind=passed
                entries=()
                [[ ${!name} != */* ]] || IFS=: read -r -d '' -a entries < <(printf %s "${!name}")
                for entry in "${entries[@]}"; do
                    if is_software "$entry" && ! is_below "$entry" "$@"; then kind=software; fi
                done
                ! is_fabric_file "$name" "${!name}" || kind=passed
                ;;
        esac
        echo "$kind $name"
    done
}

# names_data NAME VALUE: whether the value is a path to the user's files on this host.
# A directory that is plainly meant for writing is made, if its parent is the user's.
names_data() {
    local path=${2%/}
    [[ $path == /[!/]* && $path/ != */./* && $path/ != */../* ]] || return
    ! is_below "$path" /dev /proc /sys /run /var/run /var/spool /var/lib /var/log /var/cache || return
    ! is_below "${HOME:-/}" "$path" && ! is_software "$path" || return
    [[ -d $path || -f $path ]] ||
        { [[ $1 =~ _HOME$|_DIR$|CACHE && -O ${path%/*} ]] && ! is_software "${path%/*}" && mkdir -- "$path" 2>/dev/null; }
}
