# shellcheck shell=sh disable=SC2034
# The one table of environment rules. Baking and `imgbuild verify` source it inside an image, and rules.py reads it
# for `imgbuild doctor`, so it holds only assignments. Each value is a list of globs, unless it says otherwise.

# Variables that belong to a shell or a login session. They are never baked.
_shell_variables='_ PWD OLDPWD SHLVL HOME HOSTNAME USER LOGNAME MAIL SHELL TERM LINES COLUMNS
    PS[0-4] PROMPT_COMMAND PROMPT_DIRTRIM LS_COLORS LESSOPEN LESSCLOSE
    HISTCONTROL HISTFILE HISTFILESIZE HISTIGNORE HISTSIZE HISTTIMEFORMAT
    GPG_TTY SSH_AUTH_SOCK SSH_AGENT_PID which_declare IMGBUILD_* imgbuild_*'

# Secrets are never baked. A name is matched in upper case, with "_" added at both ends.
_secret_names='*_KEY_* *APIKEY* *TOKEN_* *SECRET* *PASSWORD* *PASSWD* *_PASS_ *_CREDENTIALS_*'
_secret_values='*://*:*@*'
# These only say where a secret is.
_not_secret_names='*_FILE_ *_PATH_ *_DIR_'
# These may hold a secret. They are baked, but no report shows their values.
_private_names='*KEY* *TOKEN* *PASS* *CREDENTIAL* *PROXY* *URL*'

# An alias for one of these programs in /bin, /sbin, /usr/bin or /usr/sbin is cosmetic, and is not made a command.
_cosmetic_programs='ls dir vdir tree *grep diff rm cp mv ln mkdir chmod chown chgrp
    cat less more tail df du free ps ip which clear sudo vi vim nano notify-send'

# Variables that name a directory for writing. A name is matched as for secrets.
_writing_names='*CACHE* *_TMP* *TMPDIR_ *_TEMP_* *TEMPDIR_ *_LOG_* *_LOGS_* *LOGDIR_ *_DEPOT_* *_STATE_* *STATEDIR_ *CONFIGDIR_
    *_CONFIG_DIR_ *_OUTPUT_* *_OUT_* *OUTDIR_ *_WORK_* *WORKDIR_ *_SCRATCH_* *_SPOOL_* *_RUNTIME_DIR_ *_RUN_DIR_ _XDG_*_HOME_'

# Hidden entries of a home directory that are no program's settings: those that baking reads, caches and records.
_not_settings='. .. .bash* .profile .*shrc .zprofile .*_history .*hst .*-hsts .viminfo .sudo_* .hushlogin .cache .local .nv .triton
    .npm .imgbuild* .singularity* .dockerenv .lock .exec .run .shell .test .rpmdb'

# An entrypoint looks like a wrapper if it runs "$@" with only these launchers, options and assignments before it.
# Each line is an extended regular expression.
_launchers='exec|eval|nice|env|(ba|da|a|k|z)?sh
(tini(-static)?|docker-init)( -[a-z]*[pe] [^ ]+| -[^ ]*)*
dumb-init( (-r|--rewrite) [^ ]+| -[^ ]*)*|catatonit
(setpriv|runuser)( (--re[ug]id|--groups|-[ug]) [^ ]+| -[^ ]*)*
(gosu|su-exec|sudo( -[^ ]+)* -u) [^ ]+|sudo
[^ ]+ run( [^ ]+)*'
