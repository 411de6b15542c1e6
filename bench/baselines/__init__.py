"""Gram computations in other libraries, and roofline measurements of the hardware."""
