"""The application: corpus, runner, witnesses, attribution, store, reports and commands."""
