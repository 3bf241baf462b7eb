"""From boxes to one deterministic automaton with a stack."""
