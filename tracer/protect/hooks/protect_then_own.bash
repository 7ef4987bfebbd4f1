# Stands in for protect.bash where the user has a BASH_ENV of their own, and reads that too.
{ __meshtrace_first=("$_" "${BASH_SOURCE%/*}/protect.bash" "${MESHTRACE_BASH_ENV-}"); } 2>/dev/null
. "${__meshtrace_first[1]}"
{
    # bash expands the name as if it stood in double quotes, and does not search PATH.
    builtin eval "__meshtrace_first[2]=\"${__meshtrace_first[2]//\"/\\\"}\""
    case ${__meshtrace_first[2]} in
    /*) ;;
    \~/*) __meshtrace_first[2]=${HOME-}${__meshtrace_first[2]#\~} ;;
    *) __meshtrace_first[2]=./${__meshtrace_first[2]} ;;
    esac
} 2>/dev/null
if { [[ -f ${__meshtrace_first[2]} ]]; } 2>/dev/null; then . "${__meshtrace_first[2]}"; fi
{ : "$__meshtrace_first"; } 2>/dev/null
