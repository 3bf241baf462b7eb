"""DFAs for people to read, in words and as pictures."""
