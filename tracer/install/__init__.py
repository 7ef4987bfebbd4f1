"""The daily schedule, as files that can be shown, written and removed again."""
