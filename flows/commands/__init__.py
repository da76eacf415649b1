"""The subcommands, but for `run`, `sweep` and `ui`. `cli.COMMANDS` lists them all."""
