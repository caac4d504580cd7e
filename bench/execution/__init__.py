"""From a grid of configs to finished runs, in local workers or on Slurm."""
