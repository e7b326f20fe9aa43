"""The settings schema, and the composition of `key=value` overrides into a validated Config."""
