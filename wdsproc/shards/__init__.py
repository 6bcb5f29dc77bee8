"""Bytes: shard lists, transports, the tar scanner and the writer."""
