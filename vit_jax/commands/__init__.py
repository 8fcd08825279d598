"""One file a command. Only here are the other parts wired together."""
