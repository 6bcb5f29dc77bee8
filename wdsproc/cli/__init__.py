"""One module a command: flags in, one library call, text out."""
