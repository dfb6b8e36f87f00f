"""Other machines for workers and commands, reached through OpenSSH or Slurm."""
