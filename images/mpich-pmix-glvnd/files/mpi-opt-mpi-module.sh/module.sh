# shellcheck shell=bash
# Gives bash scripts `module`, which they get from no start-up file. It costs nothing until it is called.
module() {
    # shellcheck source=/dev/null
    source /usr/share/modules/init/bash && module "$@"
}
