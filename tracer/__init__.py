"""The application: corpus, runner, backends, attribution, store, reports and commands."""
