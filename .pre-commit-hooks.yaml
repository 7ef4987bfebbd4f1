- id: meshtrace-check
  name: meshtrace check
  description: Fail if a script's dry run changes a durable file.
  language: python
  entry: meshtrace check --allow-empty
  # So that no file name is read as an option. Keep it last in your own args.
  args: ["--"]
  types: [executable]
  require_serial: true
