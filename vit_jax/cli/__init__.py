"""The command line: flags, printing and exit codes, with one file per command."""
