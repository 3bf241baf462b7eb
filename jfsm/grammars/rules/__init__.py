"""From a grammar's syntax trees to one DFA for each box, which is a part that the stack keeps track of."""
