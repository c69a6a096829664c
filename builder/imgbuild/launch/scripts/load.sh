# shellcheck shell=bash disable=SC2006
# Runs a job's script where only one line fits. In a submit file, a dollar and a parenthesis would start a macro.
imgbuild_script=`base64 -d <<<"$IMGBUILD_JOB" | gzip -d` && unset IMGBUILD_JOB && eval "$imgbuild_script"
