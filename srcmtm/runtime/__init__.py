"""Runs the network: eagerly, as a traced CPU program, or as CUDA graphs."""
