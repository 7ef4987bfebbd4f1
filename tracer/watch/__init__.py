"""The watched folders: their index, their fanotify marks, and comparing them with the disk."""
