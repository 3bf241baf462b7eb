"""From an automaton over bytes to a table over tokens, on the host."""
