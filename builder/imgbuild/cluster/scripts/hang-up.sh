# shellcheck shell=sh
# hang-up.sh DIRECTORY COMMAND...: when the input ends, as it does however imgbuild ends, closes its ssh connection.
directory=$1
shift
read -r _
"$@"
rm -rf "$directory"
