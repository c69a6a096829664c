# shellcheck shell=sh
# Runs in an image whose files only its engine can read. Prints its top-level directories that have files, and its accounts.
for directory in /*; do
    for entry in "$directory"/* "$directory"/.[!.]*; do
        [ ! -e "$entry" ] || { echo "$directory" && break; }
    done
done
[ ! -r /etc/passwd ] || while IFS= read -r line || [ -n "$line" ]; do echo "account $line"; done </etc/passwd
