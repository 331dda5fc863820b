#!/bin/sh
# Prints the index whose PyTorch suits this machine's NVIDIA driver and cards, or nothing if PyPI's does.
# PyPI's is for CUDA 13: driver 580, and Turing or later. The only other is for CUDA 12.6: driver 525, and no Blackwell.
nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | awk -F, '
    /^[0-9]+\./ { driver = int($1); if ($2 + 0 < 7.5) old = 1; if ($2 + 0 >= 10) blackwell = 1 }
    END {
        if (driver && driver < (blackwell ? 580 : 525))
            print "PyTorch cannot use this GPU until its driver is updated from " driver " to 580." > "/dev/stderr"
        else if (driver && !blackwell && (driver < 580 || old))
            print "https://download.pytorch.org/whl/cu126"
    }'
