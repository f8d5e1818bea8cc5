"""Token ids in, hypotheses out: one interface, and one file for each search."""
