"""`report --html`: one self-contained page about some runs and evaluations."""
