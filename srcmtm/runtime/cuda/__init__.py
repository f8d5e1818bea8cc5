"""CUDA graphs and their staging buffers."""
