"""The data that every stage shares: sets of characters, syntax trees, DFAs, and the budget of a build."""
