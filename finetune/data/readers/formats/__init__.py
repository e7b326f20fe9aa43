"""The file formats of tables. Each reader returns a header and rows."""
