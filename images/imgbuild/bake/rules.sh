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

# An entrypoint looks like a wrapper if it runs "$@" with only these launchers, options and assignments before it.
# Each line is an extended regular expression.
_launchers='exec|eval|nice|setpriv|sudo|env|(ba|da|a|k|z)?sh
tini(-static)?|dumb-init|catatonit|docker-init
(gosu|su-exec|sudo( -[^ ]+)* -u) [^ ]+
[^ ]+ run( [^ ]+)*'
