# Sourced by the other scripts: install whichever Debian or Ubuntu packages are missing.

# The distribution's own Python, which every user can run and which its bcc is built for.
PYTHON=${PYTHON:-/usr/bin/python3}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

refresh_package_lists() {
    [ -n "${lists_are_fresh-}" ] || as_root apt-get update -qq
    lists_are_fresh=1
}

is_installed() {
    [[ $(dpkg-query -W -f '${Status}' "$1" 2>/dev/null) == *'ok installed'* ]]
}

is_offered() {
    refresh_package_lists
    [[ $(LC_ALL=C apt-cache policy "$1") == *'Candidate: '[0-9]* ]]
}

install_missing() {
    local missing=() package
    if ! command -v apt-get >/dev/null; then
        echo "This is not Debian or Ubuntu; install the equivalents of: $*" >&2
        return
    fi
    for package; do
        is_installed "$package" || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    echo "Installing ${missing[*]}" >&2
    refresh_package_lists
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}
