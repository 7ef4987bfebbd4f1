# Read by every bash through BASH_ENV. Real runs pay for each byte here, so the rest is elsewhere.
if { [[ -f ${MESHTRACE_PROTECT-}/words/${1-} ]] && . "${BASH_SOURCE%/*}/dry_run.bash" "$_" "$@"; } 2>/dev/null
then builtin exec "${__meshtrace_client[@]}"; fi
