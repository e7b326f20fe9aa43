"""File listings of directories and archives, and what their names and contents indicate."""
