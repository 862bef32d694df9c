"""Version 1 of the wire protocol. `make stubs` generates the modules from the .proto files."""
