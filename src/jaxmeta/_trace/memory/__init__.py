"""`step_memory`: what the compiler says that a step needs, and the largest size that fits."""
