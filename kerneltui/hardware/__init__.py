"""What this machine has: devices, their readings, and compilers."""
