"""Users' files: tables in every format, and ranges."""
