"""The subcommands, but for `run` and `sweep`. `cli.COMMANDS` names the function of each."""
