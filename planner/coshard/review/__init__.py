"""Reading a finished plan: explaining it, comparing it with another, and exporting it."""
