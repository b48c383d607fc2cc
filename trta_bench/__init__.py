"""What only experiments need: the command line, models, evaluation, sweeps and reports."""
