"""The backends: eBPF or the process connector, each beside fanotify."""
