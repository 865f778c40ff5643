"""What every other folder stands on: errors, origins, files, resource limits and plots."""
