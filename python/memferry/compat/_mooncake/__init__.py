"""The stand-in for Mooncake. Callers import its `engine` as `mooncake.engine`."""
