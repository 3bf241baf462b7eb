"""From syntax trees to DFAs, and from DFAs to others: minimal, combined, or over bytes."""
