for conda_script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
    [ ! -r "$conda_script" ] || [ -z "${BASH_VERSION-}" ] || . "$conda_script"
done
unset conda_script
