"""Writing a dataset's splits in the formats that other tools read."""
