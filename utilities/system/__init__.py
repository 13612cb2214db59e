"""What the process needs from its machine: files, cores, memory, child processes, keys and deadlines."""
