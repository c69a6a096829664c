"""Text that no layer may alter, and a script that shows what has arrived."""

AWKWARD = ["a b", "it's", '"q"', "$(id)", "$$(x)", "`id`", "", "two\nlines", "back\\slash", "é #", "--mem", "--"]
SHOW = 'printf "[%s]" "$@" "$A" "$B" "$PYTHONPATH" "$(cat /dataset/f /extra/g)" >/tmp_log/log; '
SHOW += "touch ~/made /final_log/direct"
