"""Work that is spread over several processes: tensor parallelism, and the dataset map."""
