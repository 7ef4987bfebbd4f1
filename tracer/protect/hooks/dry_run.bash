# Read by protect.bash when the script's first argument may select a dry run.
# $1 is bash's first $_, and the script's arguments follow.
# It succeeds if the run is to be handed to the client, and leaves that command in an array.
# tracer/protect/environment.py describes the variables.

if [[ ${MESHTRACE_DECLINED-} == "$$" ]]; then
    builtin unset -v MESHTRACE_DECLINED
    builtin return 1
fi
if [[ ${MESHTRACE_DECLINED-} == all || ${BASH_EXECUTION_STRING+set} ]]; then
    builtin return 1
fi
if [[ ! -x ${MESHTRACE_PYTHON-} || ! -r ${BASH_SOURCE%/*}/meshtrace_client.py ]]; then
    builtin return 1
fi
if ! builtin mapfile -t __meshtrace_status <"/proc/$$/status" ||
    ! builtin mapfile -t -d '' __meshtrace_argv <"/proc/$$/cmdline"; then
    builtin return 1
fi
# bash runs a script with no #! line in a fork of itself, which has the command line of its caller.
# And Python can't start with a folder as its input.
if [[ ${__meshtrace_argv[*]: -$#} != "$0 ${*:2}" || -d /dev/stdin ]]; then
    builtin unset -v __meshtrace_status __meshtrace_argv
    builtin return 1
fi

# Imported and not run, so that its compiled form is used.
__meshtrace_client=(
    "$MESHTRACE_PYTHON" -IS -c
    'import sys; sys.path.append(sys.argv[1]); import meshtrace_client as c; c.main(*sys.argv[2:])'
    "${BASH_SOURCE%/*}" "${__meshtrace_status[*]/%/$'\n'}" "$1" "$BASH" "$0" "${__meshtrace_argv[@]}"
)
# The new bash gets -x from its arguments again. An exported SHELLOPTS must stay as it is.
[[ ${SHELLOPTS@a} == *x* ]] || builtin set +x
