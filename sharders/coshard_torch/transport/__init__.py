"""How messages travel between ranks. Whoever sends one asks its transport for the buffer, too."""
