# shellcheck shell=bash disable=SC2317,SC2329
# Reads the user's start-up files as a login shell does, since those often set up Slurm and $SCRATCH. They get neither
# our input nor our output, and cannot replace or end this shell, as `exec zsh` would. This is no function, so that
# what they declare lasts.

exec() { ((BASHPID == $$)) || builtin exec "$@"; }
exit() { ((BASHPID == $$)) || builtin exit "$@"; }
logout() { :; }
imgbuild_path=$PATH
{
    # shellcheck source=/dev/null
    [[ ! -r /etc/profile ]] || source /etc/profile
    for imgbuild_file in ~/.bash_profile ~/.bash_login ~/.profile; do
        # shellcheck source=/dev/null
        [[ ! -r $imgbuild_file ]] || { source "$imgbuild_file"; break; }
    done
} </dev/null >/dev/null 2>&1
set +aeux +o pipefail
unset -f exec exit logout

# The directories that they have dropped from PATH come back.
IFS=: read -ra imgbuild_directories <<<"$imgbuild_path"
imgbuild_path=''
for imgbuild_file in "${imgbuild_directories[@]}"; do [[ :$PATH: == *:"$imgbuild_file":* ]] || imgbuild_path+=$imgbuild_file:; done
PATH=$imgbuild_path$PATH
cd || :
