"""What all of truestep asks of a machine: devices, memory, ranks, signals, child processes and safe writes."""
