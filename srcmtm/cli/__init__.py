"""The command line. Each subcommand is the `run_command` of the module with its name."""
