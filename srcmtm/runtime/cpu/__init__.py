"""Traced inference on a CPU, and the int8 export."""
