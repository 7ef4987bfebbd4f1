"""`protect`: the hooks that hand a dry run to the observer's service, and that service's end."""
