"""The observer as a service: recognising dry runs, storing results, and telling the outlets."""
