"""The Python side of the bridge. These modules are compiled into the binary, and run in its child processes."""
