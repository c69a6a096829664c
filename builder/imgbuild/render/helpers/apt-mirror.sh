# shellcheck shell=sh disable=SC2154
# Stands in for apt's download method $_scheme during a step. It answers each request for an official archive with a
# redirection to the host's mirror, and passes all others on. So apt's sources and lists never name the mirror.
# $_mirrors is a sed script that turns an official URL into the mirror's.
exec 3>&1
_message='' _url=''
while IFS= read -r _line; do
    _message="$_message$_line
"
    case $_line in
        'URI: '*) _url=${_line#URI: } ;;
        '')
            _new=$(printf '%s\n' "$_url" | PATH=/usr/bin:/bin sed -E "$_mirrors")
            if [ "$_new" = "$_url" ]; then
                printf %s "$_message"
            else
                printf '103 Redirect\nURI: %s\nNew-URI: %s\n\n' "$_url" "$_new" >&3
            fi
            _message='' _url=''
            ;;
    esac
done | "/usr/lib/apt/methods/$_scheme"
