"""Files: model archives and tables. Nothing here knows a model class."""
