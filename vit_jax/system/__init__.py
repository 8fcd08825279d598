"""The machine around a run: devices, hosts, memory, files and the terminal."""
