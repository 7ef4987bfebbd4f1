# Read by every bash through BASH_ENV. It appends a record to the trace before each command.
# tracer/explain/trace.py describes the records.
#
# A DEBUG trap leaves `set -x` and PS4 to the script. The trace is opened anew each time, so the
# script never sees a descriptor of ours. Each call ends in "$_", which keeps that as it was.
{
    __meshtrace_record() {
        builtin printf '\0%s' bash "$EPOCHREALTIME" "$BASHPID" "$?" "${PWD-}" \
            "${BASH_COMMAND%%$'\n'*}" "${BASH_SOURCE[@]:1}" "${FUNCNAME[@]:1}" \
            "${BASH_LINENO[@]}" $'\n' >>"${BASH_SOURCE[0]%/*}/trace" || return 0
        case $BASH_COMMAND in
        trap* | set\ * | shopt\ * | ulimit\ * | builtin\ * | command\ * | *BASH_XTRACEFD*)
            __meshtrace_check ;;
        esac
    }

    # Stop before a command that would show the trap, replace it, or be harmed by it.
    __meshtrace_check() {
        builtin local rest="${BASH_COMMAND#builtin }" stop=
        rest=${rest#command }
        case $rest in
        trap | 'trap -p' | trap\ [0-9\>]*\>* | trap\ \>* | trap\ -p\ *\>*) stop=1 ;;
        trap\ *) case ${rest^^} in *\ DEBUG* | *\ RETURN*) stop=1 ;; esac ;;
        shopt\ *extdebug* | *BASH_XTRACEFD*) stop=1 ;;
        ulimit\ -*f* | ulimit\ [0-9]* | ulimit\ -*n\ [0-9] | ulimit\ -*n\ 1[0-9])
            stop=1 BASH_ENV= ;;
        set\ *)
            # Not a `for` loop, which would expand the globs among these words.
            while [[ $rest == *\ * ]]; do
                rest=${rest#* }
                case ${rest%% *} in
                --) break ;;
                -*[vrT]* | +*T* | verbose | functrace) stop=1 ;;
                esac
            done
            ;;
        esac
        if [[ $stop ]]; then
            builtin printf '\0%s' stop "$EPOCHREALTIME" "$BASHPID" '' '' \
                "${BASH_COMMAND%%$'\n'*}" $'\n' >>"${BASH_SOURCE[0]%/*}/trace" || :
            builtin trap - DEBUG
            builtin set +T
        fi
    }

    __meshtrace_start() {
        if ((BASH_VERSINFO[0] >= 5)) && [[ $- != *[vrT]* && ! ${BASH_XTRACEFD-} ]]; then
            builtin set -T
            builtin trap '{ __meshtrace_record "$_"; } 2>/dev/null' DEBUG
        fi
    }

    __meshtrace_start "$_"
} 2>/dev/null
