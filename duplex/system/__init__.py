"""What the rest needs of the machine: devices, child processes, CPU time, files and downloads."""
