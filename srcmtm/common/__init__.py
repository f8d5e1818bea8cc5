"""Files, serialization and its migrations, the settings schema, devices and errors."""
