"""One module a command. Each is a plain function, for the command line and for Python."""
