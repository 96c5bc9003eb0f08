"""The report command: a picture of runs' curves, or one self-contained HTML page about runs and evaluations."""
