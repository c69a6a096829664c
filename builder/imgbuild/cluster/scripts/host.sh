# shellcheck shell=bash
# The variables that describe the host's software. Both runtimes would pass them into the container.

# is_host_software PATH MOUNTED...: whether it is a program, or a part of an installation, that the job does not mount.
is_host_software() {
    local path=${1%/} mounted
    shift
    for mounted; do [[ $path/ != "${mounted%/}"/* || $mounted == / || $mounted == "${HOME-}" ]] || return 1; done
    case $path/ in
        /usr/* | /etc/* | /opt/* | /bin/* | /sbin/* | /lib/* | /lib64/* | /nix/* | /gnu/* | /snap/* | /cvmfs/* | /sw/*) ;;
        */apps/* | */software/* | */spack/* | */easybuild/* | */modulefiles/* | */site-packages/* | */.local/lib/*) ;;
        */bin/ | */lib/ | */lib64/ | */include/ | */man/ | */pkgconfig/ | *.so/ | *.jar/) ;;
        *) [[ -d $path/conda-meta || (-d $path/bin && (-d $path/lib || -d $path/lib64)) || ($path == */bin/* && -x $path) ]] ;;
    esac
}

# host_variables MOUNTED...: prints their names.
host_variables() {
    local name entry entries
    for name in $(compgen -e); do
        case $name in
            # The scheduler and the runtimes need these, or set them anew.
            PATH | HOME | PWD | OLDPWD | TMPDIR | SCRATCH | _ | LD_LIBRARY_PATH | XDG_*_HOME | XDG_RUNTIME_DIR) ;;
            SLURM* | SRUN_* | PMI* | APPTAINER* | SINGULARITY* | ENROOT_* | PYXIS_* | IMGBUILD_* | KRB5* | X509_*) ;;
            # The locale, which the image may not have.
            LANG | LANGUAGE | LC_* | LOCPATH | NLSPATH | GCONV_PATH) echo "$name" ;;
            # Compilers, and their options.
            CC | CXX | CPP | FC | F77 | F90 | LD | AR | AS | NM | RANLIB | MPICC | MPICXX | MPIFC | CUDACXX | CUDAHOSTCXX | \
                CFLAGS | CXXFLAGS | CPPFLAGS | FFLAGS | FCFLAGS | LDFLAGS | OMPI_CC | OMPI_CXX | OMPI_FC | MPICH_CC | \
                MPICH_CXX | MPICH_FC | CPATH | *_INCLUDE_PATH | *LIBRARY_PATH | CMAKE_*_PATH | PKG_CONFIG_*) echo "$name" ;;
            # Where a language finds itself, its packages and its start-up files.
            PYTHON*PATH | PYTHONHOME | PYTHONUSERBASE | PYTHONSTARTUP | VIRTUAL_ENV* | PYENV_* | PERL*LIB | PERL5OPT | \
                PERL_M[BM]_OPT | PERL_LOCAL_LIB_ROOT | R_HOME | R_LIBS* | R_ENVIRON* | R_PROFILE* | JAVA_HOME | CLASSPATH | \
                JULIA_*PATH | GEM_* | RUBYLIB | NODE_PATH | NVM_* | GOROOT | GOPATH | CARGO_HOME | RUSTUP_HOME | LUA_*PATH | \
                TCLLIBPATH | MATLABPATH | *_PLUGIN_PATH | CUDA_HOME | CUDA_PATH | OPAL_PREFIX | LD_PRELOAD | LD_AUDIT | \
                JRE_HOME | JDK_HOME | BASH_ENV) echo "$name" ;;
            # What module systems and package managers have loaded.
            MODULEPATH* | MODULES* | LOADEDMODULES* | _LMFILES_* | LMOD_* | __LMOD_* | __MODULES_* | _ModuleTable* | \
                EBROOT* | EBVERSION* | EBDEVEL* | SPACK_* | CONDA_* | _CONDA_* | _CE_* | MAMBA_*) echo "$name" ;;
            # The host's certificate authorities.
            SSL_CERT_* | *_CA_BUNDLE | *_CA_CERTS | *_CAINFO | *_CAPATH | *_SSL_CERT_FILE) echo "$name" ;;
            *)
                IFS=: read -r -a entries <<<"${!name}"
                for entry in "${entries[@]}"; do
                    if [[ $entry == /[!/]* ]] && is_host_software "$entry" "$@"; then echo "$name" && break; fi
                done
                ;;
        esac
    done
}
