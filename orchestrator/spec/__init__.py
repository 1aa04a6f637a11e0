"""The sweep spec: its schema, its YAML loader, and the plugins that it names."""
